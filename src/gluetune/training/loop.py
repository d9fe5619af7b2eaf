"""The one training loop. It never asks which method it is running."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gluetune.core import distributed
from gluetune.core.allocator import keep_freed_memory
from gluetune.core.batch import Batch, Encoded, chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler, Step
from gluetune.core.model import Model
from gluetune.tasks.task import Example


class StepResult(NamedTuple):
    clock: Clock
    #: None where the loss is private.
    loss: float | None
    rows: int
    tokens: int = 0
    #: The ids of the rows that lost text to the length limit.
    cut: Collection[str] = ()


def fit(
    model: Model, feed: BatchSampler, step: Step, clocks: Iterable[Clock], micro_batch_size: int | None = None
) -> Iterator[StepResult]:
    """Yields after each step, so that the caller can log, evaluate, checkpoint, average or stop."""
    keep_freed_memory()
    for clock in clocks:
        rows = encoded(model, feed(clock))
        with model.at(clock):
            loss = step(model.loss, micro_batches(model, distributed.shard(rows), micro_batch_size), clock)
        for part in model.parts.values():
            part.after(model, clock, step.forget)
        cut = [row.example.id for row in rows if row.cut]
        yield StepResult(
            clock, None if loss is None else loss.item(), len(rows), sum(row.tokens for row in rows), cut
        )


def encoded(model: Model, examples: Sequence[Example]) -> list[Encoded]:
    """Each task's rows together, shortest first."""
    by_task = defaultdict(list)
    for example in examples:
        by_task[example.task].append(example)
    return [
        row
        for task, own in by_task.items()
        for row in sorted(model.facing(task).readout.encode(own), key=lambda row: row.tokens)
    ]


def micro_batches(model: Model, rows: Sequence[Encoded], most_rows: int | None) -> list[Batch]:
    most_tokens = math.inf if model.readout.compares_rows else tokens_per_pass(model.device)
    return [
        model.facing(chunk[0].example.task).batch(chunk, labelled=True)
        for chunk in chunks(rows, most_rows, most_tokens, model.num_virtual_tokens)
    ]
