"""The weight that each source received, for the report."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gluetune.core.forward import Where
from gluetune.core.interfaces import Findings, Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.survey import survey
from gluetune.tasks.task import Example

_WEIGHTS = "source weights"


def report_weights(findings: Findings, names: Sequence[str], weights: Iterable[float]) -> None:
    findings.figures["source_weights"] = dict(zip(names, weights, strict=False))


class Weighing(Part):
    """A part whose weights depend on the row. It reports their mean over a sample of the training rows."""

    _rows: Sequence[Example] = ()

    def weighed(self, weights: Tensor, where: Where) -> None:
        """`weights` is `[n, at least the sources]`."""
        where.note((self, _WEIGHTS), weights.detach())

    def finish(self, model: Model, lesson: Lesson) -> None:
        self._rows = lesson.rows.examples

    @torch.no_grad()
    def report(self, model: Model, findings: Findings) -> None:
        if seen := [own for run in survey(model, self._rows) for own in run.notes[self, _WEIGHTS]]:
            report_weights(findings, self.options.sources, torch.cat(seen).float().mean(0).tolist())
