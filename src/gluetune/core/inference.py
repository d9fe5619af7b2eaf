"""Running a model over many examples."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gluetune.core.allocator import keep_freed_memory
from gluetune.core.axes import ABSENT
from gluetune.core.batch import chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.model import Model
from gluetune.errors import RunError
from gluetune.progress import progress
from gluetune.tasks.task import Example, Prediction

# Rows are tokenised and sorted by length this many at a time, which bounds memory.
_WINDOW = 4096


class Inferred(NamedTuple):
    predictions: list[Prediction]
    #: How many of the rows lost text to the length limit.
    cut: int


@torch.no_grad()
def score_table(
    model: Model, examples: Sequence[Example], batch_size: int | None = None
) -> tuple[Tensor, int]:
    """[E, answers] on the CPU, and how many of the rows were cut."""
    blocks: list[Tensor] = []
    places: list[int] = []
    cut = done = 0
    keep_freed_memory()
    most_tokens = tokens_per_pass(model.device, training=False) * model.backbone.lightness
    with progress("Predicting", len(examples)) as show, ExitStack() as context:
        for part in model.parts.values():
            context.enter_context(part.predicting())
        for start in range(0, len(examples), _WINDOW):
            rows = model.readout.encode(examples[start : start + _WINDOW])
            cut += sum(row.cut for row in rows)
            order = sorted(range(len(rows)), key=lambda index: -rows[index].tokens)
            places += [start + index for index in order]
            for chunk in chunks(
                [rows[index] for index in order], batch_size, most_tokens, model.prompt_slots
            ):
                blocks.append(model(model.batch(chunk)).scores)
                done += len(chunk)
                show(done, "")
    widest = max(block.shape[1] for block in blocks)
    padded = [nn.functional.pad(block, (0, widest - block.shape[1]), value=ABSENT) for block in blocks]
    table = torch.cat(padded).cpu()[torch.tensor(places).argsort()]
    if not table.isfinite().all():
        raise RunError("non_finite", "The model's scores are not finite. Train it again with a lower --lr.")
    return table, cut


def count_cut(model: Model, examples: Sequence[Example]) -> int:
    windows = (examples[start : start + _WINDOW] for start in range(0, len(examples), _WINDOW))
    return sum(row.cut for window in windows for row in model.readout.encode(window))


def infer(model: Model, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
    if not examples:
        return Inferred([], 0)
    scores, cut = score_table(model, examples, batch_size)
    return Inferred(model.readout.answer.predictions(scores, examples), cut)
