"""The linear probe: a head that is fitted on frozen features, and tuned and calibrated on held-out rows."""

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.core.network import Network
from gluetune.methods.baselines import ProbeOptions
from gluetune.methods.baselines.solving import fit_probe


class Probe(Part):
    """Fits the readout's linear layer with a convex solver, before or after any training of the backbone."""

    options: ProbeOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        if self.options.when == "before":
            self._fit(model, lesson)

    def finish(self, model: Model, lesson: Lesson) -> None:
        if self.options.when == "after":
            self._fit(model, lesson)

    def _fit(self, model: Model, lesson: Lesson) -> None:
        task = model.readout.task
        fit_probe(
            Network(model), task, self.options, lesson.rows, lesson.data_seed, lesson.metric, lesson.protocol
        )


class Quick(Part):
    """Turns dropout off for `quick`, which reads each row once and so cannot overfit it."""

    def attach(self, model: Model) -> None:
        model.backbone.turn_off_dropout()
