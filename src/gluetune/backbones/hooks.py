"""Apply methods' edits to the layers of a Hugging Face model, whether its tokens are packed or padded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, repeat
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from gluetune.backbones.feed_forward import LAYERS, FeedForward
from gluetune.backbones.matmul import linear, speeds_up_prediction
from gluetune.core.batch import Indices, Tokens
from gluetune.core.forward import Edit, Layer, Pass, Site, Where, tracking_examples, upcast
from gluetune.core.projection import Projection

#: The hidden states that enter the first block. Only the `edits` of a single pass apply there.
EMBEDDING_OUTPUT = Site("embedding_output")
# cuDNN's attention is left out, because it plans anew for each shape, and batches seldom repeat one.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

#: A dictionary of a module, one of its keys, and the value that the key has for the length of a call.
Override = tuple[MutableMapping[str, Any], str, Any]


class TokenView(NamedTuple):
    """Selects the rows that need computing from a layer's input.

    Attributes:
        sequences: The batch's source or target tokens.
        places: `[n]`, the index of each selected row among those tokens.
        shape: The input's leading axes: `[sequences, length]`, or `[tokens]` in a native block.
        cells: `[n]`, the index of each selected row in the flattened input. None selects every row.
        sparse: Whether so few rows are selected that skipping the rest pays even in a layer with no edit.
    """

    sequences: Tokens
    places: Indices
    shape: tuple[int, ...]
    cells: Tensor | None = None
    sparse: bool = False

    def gather(self, x: Tensor) -> Tensor:
        """Return the selected rows of `x`, as `[n, ...]`."""
        rows = x.flatten(0, 1) if len(self.shape) > 1 else x
        return rows if self.cells is None else rows.index_select(0, self.cells)

    def scatter(self, rows: Tensor) -> Tensor:
        """Put `[n, width]` rows back into `[*shape, width]`, with zeros in the other cells."""
        if self.cells is not None:
            rows = rows.new_zeros(math.prod(self.shape), rows.shape[-1]).index_copy_(0, self.cells, rows)
        return rows.unflatten(0, self.shape) if len(self.shape) > 1 else rows


@dataclass(frozen=True)
class ModelCall:
    """The context of one call of the Hugging Face model. A padded forward pass makes several.

    Attributes:
        run: The forward pass that the call belongs to.
        view: Returns the rows that need computing at a site.
        example_index: The example of each row inside the model.
        read_example_index: The example of each row that goes on to the head.
        block_forwards: By block or stack of blocks, a function that runs in place of its `forward`.
        weights: The working copies that stand in for parameters.
    """

    run: Pass
    view: Callable[[Site], TokenView]
    example_index: Indices
    read_example_index: Indices
    block_forwards: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    weights: Sequence[Override] = ()


class Editor:
    """Holds a model's edits, and installs them on its layers for the length of each call.

    Hugging Face layers take no extra arguments, so each edit is bound to its `Where` before the call, and the
    result replaces the layer's `forward`. Between calls, and at a site with no edit, the model is as
    transformers built it.

    Attributes:
        edits: By site, the edits that apply in every pass, innermost first.
        recomputed: The blocks that run under gradient checkpointing.
    """

    def __init__(self, sites: Mapping[Site, Projection], first_block: nn.Module | None) -> None:
        self.sites = sites
        self.edits: dict[Site, list[Edit]] = {site: [] for site in sites}
        self.recomputed: Sequence[nn.Module] = ()
        self.sites_of: dict[nn.Module, list[Site]] = defaultdict(list)
        for site, projection in sites.items():
            if site.kind not in ("ffn", "scores"):
                self.sites_of[projection.module].append(site)
        self._binding: _Binding | None = None
        self._input_hook = first_block and first_block.register_forward_pre_hook(self._edit_embedding_output)

    def release(self) -> None:
        """Remove the editor's one lasting hook from the model."""
        if self._input_hook:
            self._input_hook.remove()

    @contextmanager
    def during(self, call: ModelCall, device: torch.device) -> Iterator[None]:
        """Install the edits of `call` until the block ends."""
        lasting = self._binding.lasting if self._binding else self._lasting_forwards()
        binding = _Binding(self, call, device, lasting)
        with self.installed(binding, binding.overrides()):
            yield

    def _lasting_forwards(self) -> dict[nn.Module, Layer]:
        """Return each `forward` that a kernel or a plug-in has set on a layer. Edits go around those."""
        return {module: module.forward for module in self.sites_of if "forward" in module.__dict__}

    @contextmanager
    def installed(self, binding: "_Binding", overrides: Sequence[Override]) -> Iterator[None]:
        """Apply the `overrides` of `binding`, and put back what they replaced when the block ends."""
        absent = object()
        outer, earlier = self._binding, [values.get(key, absent) for values, key, _ in overrides]
        try:
            self._binding = binding
            for values, key, value in overrides:
                values[key] = value
            with sdpa_kernel(_CUDA_ATTENTION) if binding.device.type == "cuda" else nullcontext():
                yield
        finally:
            self._binding = outer
            for (values, key, _), value in zip(overrides, earlier, strict=True):
                if value is absent:
                    values.pop(key, None)
                else:
                    values[key] = value

    def _edit_embedding_output(self, _block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        binding = self._binding
        if binding is None or EMBEDDING_OUTPUT not in binding.edits:
            return None
        view = binding.call.view(EMBEDDING_OUTPUT)
        edit = binding.edited(EMBEDDING_OUTPUT, view, nn.Identity())
        return view.scatter(edit(view.gather(args[0]))), *args[1:]

    def score_edit(self, attention: nn.Module) -> Layer | None:
        """Return a function that edits the scores of the `attention` module in this call, or None."""
        edits = self._binding.score_edits if self._binding else None
        return edits.get(attention) if edits else None

    def show(self, site: Site, x: Tensor, watch: Callable[[Tensor, Where], None]) -> None:
        """Call `watch` with the real tokens of `x`, which are hidden states that no edit would see."""
        if binding := self._binding:
            view = binding.call.view(site)
            watch(upcast(view.gather(x)), binding.where(site, view))


class _Binding:
    """The edits of one `ModelCall`, each bound to its site and rows as a function of its input alone."""

    def __init__(
        self,
        editor: Editor,
        call: ModelCall,
        device: torch.device,
        lasting: Mapping[nn.Module, Layer],
        repeated: bool = False,
    ) -> None:
        self.lasting = lasting
        self.editor, self.call, self.device, self.repeated = editor, call, device, repeated
        self.edits = {site: edits for site, edits in editor.edits.items() if edits}
        for site, edit in call.run.edits.items():
            self.edits[site] = [*self.edits.get(site, ()), edit]
        self.score_edits = {
            editor.sites[site].module: self.edited(site, call.view(site), nn.Identity())
            for site in self.edits
            if site.kind == "scores" and site in editor.sites
        }
        self._ffn_input: Tensor | None = None

    def overrides(self) -> list[Override]:
        """Return what the modules' attributes are for the length of the call.

        The binding must not keep them, because they refer to it. That reference cycle would hold each pass's
        copy of the weights until the garbage collector came by, which can take thousands of steps.
        """
        forwards = self._layer_forwards() | self._block_forwards()
        return [*((vars(module), "forward", f) for module, f in forwards.items()), *self.call.weights]

    def where(self, site: Site, view: TokenView) -> Where:
        return Where(self.call.run, site, view.sequences, view.places, self.device, self.repeated)

    def edited(self, site: Site, view: TokenView, layer: Layer) -> Layer:
        """Return `layer` wrapped in the edits at `site`, with the last edit outermost."""
        return _wrapped(layer, self.edits.get(site, ()), self.where(site, view))

    def _layer_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """Return a `forward` for each linear layer that has an edit, skips rows or may predict faster."""
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        predicts = speeds_up_prediction(self.device)
        replaced = {site._replace(kind=kind) for site in self.edits if site.kind == "ffn" for kind in LAYERS}
        for module, sites in self.editor.sites_of.items():
            # In a fused layer, the last site is the values, which every token needs.
            site, view = sites[-1], self.call.view(sites[-1])
            if site in replaced:
                forwards[module] = self._ffn_forward(site) if site.kind == "ffn_out" else self._save_ffn_input
            elif view.sparse or not self.edits.keys().isdisjoint(sites):
                forwards[module] = self._on_rows(sites, view)
            elif predicts and module not in self.lasting:
                forwards[module] = MethodType(linear, module)
        return forwards

    def _layer(self, sites: Sequence[Site], view: TokenView) -> Layer:
        """Return the linear layer at `sites` with its edits, as a function of `[n, inputs]` rows."""
        projection = self.editor.sites[sites[0]]
        layer = self.lasting.get(projection.module) or partial(linear, projection.module)
        if len(sites) == 1:
            return self.edited(sites[0], view, layer)
        chunks = [(self.edits.get(site, ()), self.where(site, view)) for site in sites]
        return partial(_run_fused, projection, layer, chunks)

    def _on_rows(self, sites: Sequence[Site], view: TokenView) -> Layer:
        """Return a `forward` that runs the edited layer at `sites` on the rows of `view` alone."""
        layer = self._layer(sites, view)
        if view.cells is None:
            return layer if len(view.shape) == 1 else _on_packed_rows(layer)
        example_index = view.sequences.example_index[view.places]

        def forward(x: Tensor) -> Tensor:
            if x.ndim == 3 and x.shape[:2] != view.shape:  # DeBERTa's relative positions are not tokens.
                other = TokenView(view.sequences, view.places[:0], x.shape[:2])
                return _run_on_rows(self._layer(sites, other), other, None, x)
            return _run_on_rows(layer, view, example_index, x)

        return forward

    def _save_ffn_input(self, x: Tensor) -> Tensor:
        self._ffn_input = x
        return x.new_empty(*x.shape[:-1], 0)

    def _ffn_forward(self, site: Site) -> Layer:
        """Return a `forward` for the output projection that lets one edit replace the feed-forward network.

        The input projections save their input and return a zero-width tensor, which makes the activation a
        no-op. The output projection then runs the edit on the saved input.
        """
        ffn_site, view = site._replace(kind="ffn"), self.call.view(site)
        network: FeedForward = self.editor.sites[ffn_site].module

        def run_layer(kind: str, rows: Tensor) -> Tensor:
            return self.edited(site._replace(kind=kind), view, partial(network.layer, kind))(rows)

        def forward(_: Tensor) -> Tensor:
            assert self._ffn_input is not None
            x, self._ffn_input = self._ffn_input, None
            edited = self.edited(ffn_site, view, partial(network, run_layer=run_layer))
            return _run_on_rows(edited, view, view.sequences.example_index[view.places], x)

        return forward

    def _block_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """Return a `forward` for each block that is native, compiled or checkpointed."""
        forwards = dict(self.call.block_forwards)
        if torch.is_grad_enabled() and not self.repeated:
            for block in self.editor.recomputed:
                forwards[block] = partial(self._checkpointed, block, forwards.get(block, block.forward))
        return forwards

    @cached_property
    def _repetition(self) -> tuple["_Binding", list[Override]]:
        binding = _Binding(self.editor, self.call, self.device, self.lasting, repeated=True)
        return binding, binding.overrides()

    def _checkpointed(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a block under gradient checkpointing, so that its replay sees the same edits and mode."""
        training, is_replay = block.training, chain([False], repeat(True))

        def replay(*args: Any) -> Any:
            # By the time of the backward pass, other passes may have run with other edits and modes.
            current = block.training
            try:
                block.train(training)
                with self.editor.installed(*self._repetition) if next(is_replay) else nullcontext():
                    return forward(*args, **kwargs)
            finally:
                block.train(current)

        return checkpoint(replay, *args, use_reentrant=False)


def _wrapped(layer: Layer, edits: Sequence[Edit], where: Where) -> Layer:
    for edit in edits:
        layer = partial(_run_edit, edit, layer, where)
    return layer


def _run_edit(edit: Edit, inner: Layer, where: Where, x: Tensor) -> Tensor:
    return edit(inner, x, where)


def _on_packed_rows(layer: Layer) -> Layer:
    """Return a `forward` that runs `layer` on a packed input, `[1, T, ...]`, which OPT may have flattened.

    It is a closure, because torch.compile traces a module anew for each `partial` that is its `forward`.
    """
    return lambda x: layer(x) if x.ndim == 2 and x.is_floating_point() else layer(x.squeeze(0)).unsqueeze(0)


def _run_on_rows(layer: Layer, view: TokenView, example_index: Indices | None, x: Tensor) -> Tensor:
    """Run `layer` on the rows of `x` that `view` selects, and put its outputs in their places."""
    if x.is_floating_point():  # The leading axes may be flattened, as in OPT's feed-forward network.
        view = view._replace(shape=x.shape[:-1])
    with tracking_examples(example_index):
        return view.scatter(layer(view.gather(x)))


def _run_fused(
    projection: Projection, layer: Layer, chunks: Sequence[tuple[Sequence[Edit], Where]], rows: Tensor
) -> Tensor:
    """Run each chunk of a fused layer through its edits. They share a matmul unless an edit changes it."""
    fused = projection.split(layer(rows))

    def run_chunk(index: int, x: Tensor) -> Tensor:
        return (fused if x is rows else projection.split(layer(x)))[index]

    layers = [_wrapped(partial(run_chunk, index), *chunk) for index, chunk in enumerate(chunks)]
    return projection.join([chunk(rows) for chunk in layers])
