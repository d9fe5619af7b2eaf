"""A torch model behind the pipeline's `Estimator` interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file

from gluetune.core.deciders import Decider, Floats
from gluetune.core.estimator import Estimator, Layer
from gluetune.core.inference import count_cut, score_table
from gluetune.core.interfaces import Findings
from gluetune.core.model import Model
from gluetune.messages import Notice
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.spec import TRAINING_ONLY
from gluetune.runs.record import Json
from gluetune.runs.weights import writing_weights
from gluetune.tasks.task import Example


class Network(Estimator):
    """A view of `model` that holds no state of its own, so it may be made wherever it is needed."""

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, model.device

    @property
    def decider(self) -> Decider:
        return self.model.readout.answer.decider

    @decider.setter
    def decider(self, decider: Decider) -> None:
        self.model.readout.answer.adopt(decider)

    def scores(self, examples: Sequence[Example], batch_size: int | None = None) -> tuple[Floats, int]:
        table, cut = score_table(self.model, examples, batch_size)
        return table.numpy(), cut

    def fit_features(self, examples: Sequence[Example]) -> Any:
        readout: Any = self.model.readout
        return readout.features(self.model, examples)

    def set_layer(self, layer: Layer) -> None:
        head: Any = self.model.readout.layer
        head.weight.data = torch.tensor(layer.weight, device=self.device)
        if head.bias is not None:
            head.bias.data = torch.tensor(layer.bias, device=self.device)

    def trained_values(self) -> int:
        return self.model.trained_values()

    def save(self, path: Path, recipe: Recipe) -> None:
        dropped = recipe.names(*TRAINING_ONLY)
        kept = {
            name: tensor.contiguous()
            for name, tensor in self.model.saved().items()
            if name.partition(".")[0] not in dropped
        }
        with writing_weights(path) as draft:
            save_file(kept, draft)

    def for_task(self, task: str) -> Self:
        return type(self)(self.model.for_task(task))

    def count_cut(self, examples: Sequence[Example]) -> int:
        return count_cut(self.model, examples)

    def report(self, figures: Json, warnings: list[Notice], *, with_parts: bool) -> None:
        findings = Findings(figures, warnings)
        self.model.backbone.report(findings)
        for part in self.model.parts.values() if with_parts else ():
            part.report(self.model, findings)
