"""Reporting how much weight a transfer method gave to each of its sources."""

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
    """Add the sources' weights to the run's report. Any weights beyond the named sources are left out."""
    findings.figures["source_weights"] = dict(zip(names, weights, strict=False))


class ReportsSourceWeights(Part):
    """A part whose source weights depend on the input, and which reports their mean on training rows."""

    _rows: Sequence[Example] = ()

    def record_weights(self, weights: Tensor, where: Where) -> None:
        """Keep the `weights` that this pass used, `[rows, choices]`, whose first columns are the sources'."""
        where.note((self, _WEIGHTS), weights.detach())

    def finish(self, model: Model, lesson: Lesson) -> None:
        self._rows = lesson.rows.examples

    @torch.no_grad()
    def report(self, model: Model, findings: Findings) -> None:
        if seen := [weights for run in survey(model, self._rows) for weights in run.notes[self, _WEIGHTS]]:
            report_weights(findings, self.options.sources, torch.cat(seen).float().mean(0).tolist())
