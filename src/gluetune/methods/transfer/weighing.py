"""The weight that each source received, for the report."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gluetune.core.axes import Findings, Lesson, Part
from gluetune.core.model import Model
from gluetune.core.passes import Where
from gluetune.tasks.task import Example

_SAMPLE, _ROWS_PER_PASS = 128, 8
_WEIGHTS = "source weights"


def report_weights(findings: Findings, names: Sequence[str], weights: Iterable[float]) -> None:
    findings.figures["source_weights"] = dict(zip(names, weights, strict=False))


class Weighing(Part):
    """A part whose weights depend on the row. It reports their mean over a sample of the training rows."""

    _sample: Sequence[Example] = ()

    def weighed(self, weights: Tensor, where: Where) -> None:
        """`weights` is `[n, at least the sources]`."""
        where.note((self, _WEIGHTS), weights.detach())

    def finish(self, model: Model, lesson: Lesson) -> None:
        self._sample = lesson.rows.examples[:: math.ceil(len(lesson.rows) / _SAMPLE) or 1]

    @torch.no_grad()
    def report(self, model: Model, findings: Findings) -> None:
        seen = []
        for task in dict.fromkeys(example.task for example in self._sample):
            facing = model.facing(task)
            rows = facing.readout.encode([example for example in self._sample if example.task == task])
            for start in range(0, len(rows), _ROWS_PER_PASS):
                seen += facing(facing.batch(rows[start : start + _ROWS_PER_PASS])).notes[self, _WEIGHTS]
        if seen:
            report_weights(findings, self.options.sources, torch.cat(seen).float().mean(0).tolist())
