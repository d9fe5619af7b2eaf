"""Routing a stock model's layers through edits, whatever shape the model holds its tokens in."""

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

#: The states that enter the first block, after any positions, LayerNorm and dropout. Only a pass's own
#: `edits` apply there.
EMBEDDING_OUTPUT = Site("embedding_output")


class View(NamedTuple):
    """The rows of a layer's `[lines, length, ...]` input that matter."""

    lines: Tokens
    #: [n], their places among those flat tokens.
    places: Indices
    #: The input's `[lines, length]`.
    shape: tuple[int, ...]
    #: [n], their places in the flattened input. None means every row.
    cells: Tensor | None = None
    #: So few rows matter that leaving the rest out pays even where nothing is edited.
    sparse: bool = False

    def gather(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return rows if self.cells is None else rows.index_select(0, self.cells)

    def scatter(self, rows: Tensor) -> Tensor:
        """Back to `[lines, length, ...]`, with zeros in the other cells."""
        if self.cells is not None:
            rows = rows.new_zeros(math.prod(self.shape), rows.shape[-1]).index_copy_(0, self.cells, rows)
        return rows.unflatten(0, self.shape)


class Frame(NamedTuple):
    """One call of the stock model."""

    run: Pass
    view: Callable[[Site], View]
    #: The example of each row, inside the stock model and then among the rows that are read.
    example_index: Indices
    read_owners: Indices
    repeated: bool = False

    def where(self, site: Site, view: View, x: Tensor) -> Where:
        return Where(self.run, site, view.lines, view.places, x.device, self.repeated)


class Editor:
    """Stock layers take no extra arguments, so the call in progress reaches them through this object."""

    def __init__(self, sites: Mapping[Site, Projection], first_block: nn.Module | None) -> None:
        self.edits: dict[Site, list[Edit]] = {site: [] for site in sites}
        self._frame: Frame | None = None
        self._ffn_input: Tensor | None = None
        self._scores = {own.module: site for site, own in sites.items() if site.kind == "scores"}
        sites_of: dict[nn.Module, list[Site]] = defaultdict(list)
        for site, projection in sites.items():
            if site.kind not in ("ffn", "scores"):
                sites_of[projection.module].append(site)
        for module, own_sites in sites_of.items():
            layer = partial(linear, module) if type(module) is nn.Linear else module.forward
            layer = partial(self._run_layer, own_sites, layer)
            if (site := own_sites[0]).kind in LAYERS:
                layer = partial(self._run_in_ffn, site, sites[site._replace(kind="ffn")].module, layer)
            module.forward = layer
        self._taken_over = list(sites_of)
        self._input_hook = (
            None
            if first_block is None
            else first_block.register_forward_pre_hook(self._edit_embedding_output)
        )

    def release(self) -> None:
        """Give the layers their own `forward` back."""
        for module in self._taken_over:
            del module.forward
        if self._input_hook:
            self._input_hook.remove()

    def score_edit(self, attention: nn.Module) -> Layer | None:
        """What the call in progress makes of the scores in `attention`, if anything."""
        frame, site = self._frame, self._scores.get(attention)
        if frame is None or site is None or not (edits := self._edits_at(site, frame.run)):
            return None
        return lambda x: _edited(nn.Identity(), edits, frame.where(site, frame.view(site), x))(x)

    @contextmanager
    def during(self, frame: Frame | None) -> Iterator[None]:
        outer, self._frame = self._frame, frame
        try:
            yield
        finally:
            self._frame = outer

    def show(self, site: Site, x: Tensor, watch: Callable[[Tensor, Where], None]) -> None:
        """Hand `watch` the real tokens of `x`, which no layer's edit would see."""
        if frame := self._frame:
            view = frame.view(site)
            watch(view.gather(x), frame.where(site, view, x))

    def recompute(self, block: nn.Module) -> None:
        """Drop the block's activations, and compute them again in the backward pass."""
        block.forward = partial(self._run_block, block, block.forward)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        frame, training = self._frame, block.training
        frames = chain([frame], repeat(frame and frame._replace(repeated=True)))

        def as_in_its_own_pass(*args: Any) -> Any:
            # By the time of the backward pass, other passes may have run with other edits and modes.
            current = block.training
            try:
                block.train(training)
                with self.during(next(frames)):
                    return forward(*args, **kwargs)
            finally:
                block.train(current)

        return checkpoint(as_in_its_own_pass, *args, use_reentrant=False)

    def _edit_embedding_output(self, _block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        frame = self._frame
        if frame is None or (edit := frame.run.edits.get(EMBEDDING_OUTPUT)) is None:
            return None
        states, *rest = args
        view = frame.view(EMBEDDING_OUTPUT)
        edited = edit(nn.Identity(), view.gather(states), frame.where(EMBEDDING_OUTPUT, view, states))
        return view.scatter(edited), *rest

    def _edits_at(self, site: Site, run: Pass) -> list[Edit]:
        return self.edits[site] + ([run.edits[site]] if site in run.edits else [])

    def _run_layer(self, sites: Sequence[Site], layer: Layer, x: Tensor) -> Tensor:
        if (frame := self._frame) is None:
            return layer(x)
        edits = [self._edits_at(site, frame.run) for site in sites]
        view = frame.view(sites[0])
        if x.shape[:2] != view.shape:  # No tokens, but something that all of them share.
            view, example_index = View(view.lines, view.places[:0], x.shape[:2]), None
        elif not (any(edits) or (view.sparse and len(sites) == 1)):
            return layer(x)
        else:
            if len(sites) > 1 and view.sparse:  # A fused layer also makes keys and values, for every token.
                view = frame.view(sites[-1])
            example_index = view.lines.example_index[view.places]
        rows = view.gather(x)
        with tracking_examples(example_index):
            shares = [
                _edited(share, own_edits, frame.where(site, view, x))(rows)
                for share, own_edits, site in zip(_shares(layer, rows, len(sites)), edits, sites, strict=True)
            ]
        return view.scatter(shares[0] if len(shares) == 1 else torch.cat(shares, -1))

    def _run_in_ffn(self, site: Site, network: FeedForward, layer: Layer, x: Tensor) -> Tensor:
        """No one stock module is the whole network in every family, so its last layer stands in for it.

        The earlier layers hand their input over, and leave the stock code between them zero columns.
        """
        frame, whole = self._frame, site._replace(kind="ffn")
        if frame is None or not (edits := self._edits_at(whole, frame.run)):
            return layer(x)
        if site.kind != "ffn_out":
            self._ffn_input = x
            return x.new_empty(*x.shape[:-1], 0)
        assert self._ffn_input is not None
        x, self._ffn_input = self._ffn_input, None
        view = frame.view(site)

        def through(kind: str, rows: Tensor) -> Tensor:
            own = site._replace(kind=kind)
            where = frame.where(own, view, rows)
            return _edited(partial(network.layer, kind), self._edits_at(own, frame.run), where)(rows)

        with tracking_examples(view.lines.example_index[view.places]):
            edited = _edited(partial(network, through=through), edits, frame.where(whole, view, x))
            return view.scatter(edited(view.gather(x)))


def _edited(layer: Layer, edits: Sequence[Edit], where: Where) -> Layer:
    if not edits:
        return layer
    return lambda x: edits[-1](_edited(layer, edits[:-1], where), x, where)


def _shares(layer: Layer, rows: Tensor, count: int) -> list[Layer]:
    """A fused layer as `count` separate ones, which share one product unless an edit changes the input."""
    if count == 1:
        return [layer]
    together = layer(rows).chunk(count, -1)

    def share(index: int, x: Tensor) -> Tensor:
        return (together if x is rows else layer(x).chunk(count, -1))[index]

    return [partial(share, index) for index in range(count)]
