"""Apply methods' edits to the layers of a Hugging Face model, whether its tokens are packed or padded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gluetune.backbones.feed_forward import LAYERS, FeedForward
from gluetune.backbones.matmul import linear
from gluetune.core.batch import Indices, Tokens
from gluetune.core.forward import Edit, Layer, Pass, Site, Where, tracking_examples
from gluetune.core.interfaces import Projection

#: The hidden states that enter the first block. Only the `edits` of a single pass apply there.
EMBEDDING_OUTPUT = Site("embedding_output")


class TokenView(NamedTuple):
    """Selects the rows that need computing from a layer's `[sequences, length, ...]` input.

    Attributes:
        sequences: The batch's source or target tokens.
        places: `[n]`, the index of each selected row among those tokens.
        shape: The input's `[sequences, length]`.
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
        rows = x.flatten(0, 1)
        return rows if self.cells is None else rows.index_select(0, self.cells)

    def scatter(self, rows: Tensor) -> Tensor:
        """Put `[n, width]` rows back into `[sequences, length, width]`, with zeros in the other cells."""
        if self.cells is not None:
            rows = rows.new_zeros(math.prod(self.shape), rows.shape[-1]).index_copy_(0, self.cells, rows)
        return rows.unflatten(0, self.shape)


class ModelCall(NamedTuple):
    """The context of one call of the Hugging Face model. A padded forward pass makes several.

    Attributes:
        run: The forward pass that the call belongs to.
        view: Returns the rows that need computing at a site.
        example_index: The example of each row inside the model.
        read_example_index: The example of each row that goes on to the head.
        repeated: Whether gradient checkpointing is repeating the call.
    """

    run: Pass
    view: Callable[[Site], TokenView]
    example_index: Indices
    read_example_index: Indices
    repeated: bool = False

    def where(self, site: Site, view: TokenView, x: Tensor) -> Where:
        return Where(self.run, site, view.sequences, view.places, x.device, self.repeated)


class Editor:
    """Patches the `forward` of a model's layers so that they run their edits.

    Hugging Face layers take no extra arguments, so they find the `ModelCall` in progress on this object.
    """

    def __init__(self, sites: Mapping[Site, Projection], first_block: nn.Module | None) -> None:
        self.edits: dict[Site, list[Edit]] = {site: [] for site in sites}
        self._call: ModelCall | None = None
        self._ffn_input: Tensor | None = None
        self._scores = {layer.module: site for site, layer in sites.items() if site.kind == "scores"}
        sites_of: dict[nn.Module, list[Site]] = defaultdict(list)
        for site, projection in sites.items():
            if site.kind not in ("ffn", "scores"):
                sites_of[projection.module].append(site)
        for module, module_sites in sites_of.items():
            site = module_sites[0]
            layer = partial(self._run_layer, module_sites, sites[site], partial(linear, module))
            if site.kind in LAYERS:
                network = sites.get(site._replace(kind="ffn"))
                layer = partial(self._run_in_ffn, site, network.module if network else None, layer)
            module.forward = layer
        self._patched = list(sites_of)
        self._input_hook = None
        if first_block is not None:
            self._input_hook = first_block.register_forward_pre_hook(self._edit_embedding_output)

    def release(self) -> None:
        """Remove the patches, so that the layers run their original `forward` again."""
        for module in self._patched:
            del module.forward
        if self._input_hook:
            self._input_hook.remove()

    def score_edit(self, attention: nn.Module) -> Layer | None:
        """Return a function that edits the scores of the `attention` module in this call, or None."""
        call, site = self._call, self._scores.get(attention)
        if call is None or site is None or not (edits := self._edits_at(site, call.run)):
            return None
        return lambda x: _edited(nn.Identity(), edits, call.where(site, call.view(site), x))(x)

    @contextmanager
    def during(self, call: ModelCall | None) -> Iterator[None]:
        """Make `call` the one in progress for the duration of the block."""
        outer, self._call = self._call, call
        try:
            yield
        finally:
            self._call = outer

    def show(self, site: Site, x: Tensor, watch: Callable[[Tensor, Where], None]) -> None:
        """Call `watch` with the real tokens of `x`, which are hidden states that no edit would see."""
        if call := self._call:
            view = call.view(site)
            watch(view.gather(x), call.where(site, view, x))

    def recompute(self, block: nn.Module) -> None:
        """Turn on gradient checkpointing for `block`."""
        block.forward = partial(self._run_block, block, block.forward)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a block under gradient checkpointing, so that its replay sees the same edits and mode."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        call, training = self._call, block.training
        calls = chain([call], repeat(call and call._replace(repeated=True)))

        def replay(*args: Any) -> Any:
            # By the time of the backward pass, other passes may have run with other edits and modes.
            current = block.training
            try:
                block.train(training)
                with self.during(next(calls)):
                    return forward(*args, **kwargs)
            finally:
                block.train(current)

        return checkpoint(replay, *args, use_reentrant=False)

    def _edit_embedding_output(self, _block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        call = self._call
        if call is None or (edit := call.run.edits.get(EMBEDDING_OUTPUT)) is None:
            return None
        states, *rest = args
        view = call.view(EMBEDDING_OUTPUT)
        edited = edit(nn.Identity(), view.gather(states), call.where(EMBEDDING_OUTPUT, view, states))
        return view.scatter(edited), *rest

    def _edits_at(self, site: Site, run: Pass) -> list[Edit]:
        return self.edits[site] + ([run.edits[site]] if site in run.edits else [])

    def _run_layer(self, sites: Sequence[Site], projection: Projection, layer: Layer, x: Tensor) -> Tensor:
        """Run a layer through its edits, on the rows that need it. A fused layer has several `sites`."""
        if (call := self._call) is None:
            return layer(x)
        edits = [self._edits_at(site, call.run) for site in sites]
        view = call.view(sites[0])
        if x.shape[:2] != view.shape:  # The rows are not tokens, as with DeBERTa's relative positions.
            view, example_index = TokenView(view.sequences, view.places[:0], x.shape[:2]), None
        elif not (any(edits) or (view.sparse and len(sites) == 1)):
            return layer(x)
        else:
            if len(sites) > 1 and view.sparse:  # A fused layer also makes keys and values, for every token.
                view = call.view(sites[-1])
            example_index = view.sequences.example_index[view.places]
        rows = view.gather(x)
        with tracking_examples(example_index):
            chunks = zip(_unfused(layer, rows, projection), edits, sites, strict=True)
            outputs = [_edited(f, hooks, call.where(site, view, x))(rows) for f, hooks, site in chunks]
        return view.scatter(projection.join(outputs))

    def _run_in_ffn(self, site: Site, network: FeedForward | None, layer: Layer, x: Tensor) -> Tensor:
        """Let one edit replace the whole feed-forward network.

        The input projections save their input and return a zero-width tensor, which makes the activation a
        no-op. The output projection then runs the edit on the saved input.
        """
        call, ffn_site = self._call, site._replace(kind="ffn")
        if call and x.ndim == 2:  # OPT flattens the batch before this network.
            return self._run_in_ffn(site, network, layer, x.unflatten(0, call.view(site).shape)).flatten(0, 1)
        if call is None or network is None or not (edits := self._edits_at(ffn_site, call.run)):
            return layer(x)
        if site.kind != "ffn_out":
            self._ffn_input = x
            return x.new_empty(*x.shape[:-1], 0)
        assert self._ffn_input is not None
        x, self._ffn_input = self._ffn_input, None
        view = call.view(site)

        def run_layer(kind: str, rows: Tensor) -> Tensor:
            layer_site = site._replace(kind=kind)
            where = call.where(layer_site, view, rows)
            return _edited(partial(network.layer, kind), self._edits_at(layer_site, call.run), where)(rows)

        with tracking_examples(view.sequences.example_index[view.places]):
            edited = _edited(partial(network, run_layer=run_layer), edits, call.where(ffn_site, view, x))
            return view.scatter(edited(view.gather(x)))


def _edited(layer: Layer, edits: Sequence[Edit], where: Where) -> Layer:
    """Return `layer` wrapped in `edits`, with the last edit outermost."""
    if not edits:
        return layer
    return lambda x: edits[-1](_edited(layer, edits[:-1], where), x, where)


def _unfused(layer: Layer, rows: Tensor, projection: Projection) -> list[Layer]:
    """Split a fused layer into its chunks, which share one matmul unless an edit changes the input."""
    if projection.num_chunks == 1:
        return [layer]
    fused = projection.split(layer(rows))

    def chunk(index: int, x: Tensor) -> Tensor:
        return (fused if x is rows else projection.split(layer(x)))[index]

    return [partial(chunk, index) for index in range(projection.num_chunks)]
