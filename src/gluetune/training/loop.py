"""The one training loop. It never asks which method it is running."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gluetune.core.axes import Feed, Step
from gluetune.core.batch import Encoded, chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.model import Model
from gluetune.core.passes import Clock


class Stepped(NamedTuple):
    clock: Clock
    loss: float
    rows: Sequence[Encoded]


def fit(
    model: Model, feed: Feed, step: Step, clocks: Iterable[Clock], micro_batch_size: int | None = None
) -> Iterator[Stepped]:
    """Yields after each step, so that the caller can log, evaluate, checkpoint or stop."""
    most_tokens = tokens_per_pass(model.device)
    for clock in clocks:
        rows = sorted(model.readout.encode(feed(clock)), key=lambda row: row.tokens)
        batches = [model.batch(chunk, labelled=True) for chunk in chunks(rows, micro_batch_size, most_tokens)]
        loss = step(model.loss, batches, clock)
        for part in model.parts.values():
            part.after(model, clock)
        yield Stepped(clock, loss.item(), rows)
