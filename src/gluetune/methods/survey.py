"""Running a model on a sample of the training examples, so that a method can report how it behaves."""

import math
from collections.abc import Iterator, Sequence

from gluetune.core.batch import chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.forward import Pass
from gluetune.core.model import Model
from gluetune.tasks.task import Example

_MOST_ROWS = 128


def survey(model: Model, examples: Sequence[Example]) -> Iterator[Pass]:
    """Yield the model's forward passes over at most 128 evenly spaced `examples`, a batch at a time."""
    sample = examples[:: math.ceil(len(examples) / _MOST_ROWS) or 1]
    rows = [row for example in sample for row in model.for_task(example.task).readout.encode([example])]
    for chunk in chunks(rows, None, tokens_per_pass(model.device, training=False), model.num_virtual_tokens):
        facing = model.for_task(chunk[0].example.task)
        yield facing(facing.batch(chunk))
