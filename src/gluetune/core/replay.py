"""Passes as CUDA graphs. A small pass keeps a GPU waiting for Python, and a recorded one needs no Python."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from gluetune.core.axes import Loss
from gluetune.core.batch import Batch
from gluetune.core.model import Model
from gluetune.core.seeds import seeded
from gluetune.messages import log

# Recording costs a few passes, so an outline must first show that it recurs.
_SIGHTINGS = 3
_MOST_RECORDINGS = 64


def backpropagate(loss: Loss, batch: Batch, rows: int, dropout: int) -> Tensor:
    """Add the batch's share of the mean gradient over `rows` to each `.grad`. Returns that of the loss."""
    share = loss(batch, dropout=dropout, commit=True).sum() / rows
    share.backward()
    return share.detach()


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    #: The graph reads and writes these at their addresses.
    columns: dict[str, Tensor]
    share: Tensor


class Replays:
    """`backpropagate` for a replayable model. A pass gives the same result whether or not it is replayed."""

    def __init__(self, model: Model) -> None:
        self._model, self._device = model, model.device
        self._sightings: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, Recording] = {}
        self._gradients: dict[nn.Parameter, Tensor] = {}
        self._recordable = True
        # Nothing in the pool is read after the next pass begins, so all the graphs can share it.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)

    def __call__(self, loss: Loss, batch: Batch, rows: int, dropout: int) -> Tensor:
        batch = self._model.backbone.steadied(batch)
        key = cast(Hashable, (loss, rows, batch.outline))
        self._attach_gradients()
        self._sightings[key] += 1
        if self._sightings[key] == _SIGHTINGS and self._may_record():
            self._record(key, loss, batch, rows)
        if recording := self._recordings.get(key):
            for name, column in recording.columns.items():
                column.copy_(batch.columns[name])
            with seeded(dropout, self._device):
                recording.graph.replay()
            return recording.share.clone()
        share = backpropagate(loss, batch, rows, dropout)
        self._gradients = {own: own.grad for own in self._model.parameters() if own.grad is not None}
        return share

    def _attach_gradients(self) -> None:
        """The optimiser drops them after each step, but the graphs go on adding to the same memory."""
        if dropped := {own: kept for own, kept in self._gradients.items() if own.grad is None}:
            torch._foreach_zero_(list(dropped.values()))
            for parameter, kept in dropped.items():
                parameter.grad = kept

    def _may_record(self) -> bool:
        """The pool is closed to ordinary passes, so there must be room for a pass twice over."""
        roomy = torch.cuda.mem_get_info(self._device)[0] > torch.cuda.max_memory_allocated(self._device)
        return self._recordable and roomy and len(self._recordings) < _MOST_RECORDINGS

    def _record(self, key: Hashable, loss: Loss, batch: Batch, rows: int) -> None:
        graph = torch.cuda.CUDAGraph()
        columns = {name: column.clone() for name, column in batch.columns.items()}
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
                _never_waiting(),
            ):
                share = backpropagate(loss, replace(batch, columns=columns), rows, dropout=0)
        except RuntimeError as error:  # Some stock models read a value back, as dynamic RoPE does.
            log.debug("Passes are not replayed: %s", error)
            self._recordable = False
        else:
            self._recordings[key] = Recording(graph, columns, share)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Refuse a wait for the device before CUDA does, which would leave the recording unable to end."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the check is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)
