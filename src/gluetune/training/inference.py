"""Running a model over many examples."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gluetune.core.batch import chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.model import Model
from gluetune.errors import RunError
from gluetune.readouts.answers import ABSENT
from gluetune.tasks.task import Example, Prediction
from gluetune.training.progress import progress

#: Rows are tokenised and sorted by length this many at a time, which bounds memory.
WINDOW = 4096


class Inferred(NamedTuple):
    scores: Tensor
    predictions: list[Prediction]
    #: How many of the rows lost text to the length limit.
    cut: int


@torch.no_grad()
def infer(model: Model, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
    scores: dict[int, Tensor] = {}
    cut = 0
    with progress("Predicting", len(examples)) as show:
        for start in range(0, len(examples), WINDOW):
            rows = model.readout.encode(examples[start : start + WINDOW])
            cut += sum(row.cut for row in rows)
            order = sorted(range(len(rows)), key=lambda index: -rows[index].tokens)
            places = iter(order)
            for chunk in chunks([rows[index] for index in order], batch_size, tokens_per_pass(model.device)):
                scores |= {start + next(places): own for own in model(model.batch(chunk)).scores.cpu()}
                show(len(scores), "")
    if not scores:
        return Inferred(torch.empty(0, 0), [], 0)
    ordered = [scores[index] for index in range(len(examples))]
    table = nn.utils.rnn.pad_sequence(ordered, batch_first=True, padding_value=ABSENT)
    if not table.isfinite().all():
        raise RunError("non_finite", "The model's scores are not finite. Train it again with a lower --lr.")
    return Inferred(table, model.readout.answer.predictions(table, examples), cut)
