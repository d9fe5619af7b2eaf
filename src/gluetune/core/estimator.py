"""A model as the pipeline scores, calibrates and saves it, whether or not it is made of torch modules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gluetune.core.deciders import ClassDecider, Decider, Floats, NumberDecider
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Json, Protocol
from gluetune.tasks.task import Example, Prediction

if TYPE_CHECKING:
    import torch


class Inferred(NamedTuple):
    """A model's predictions, and how many of the rows were truncated to the length limit."""

    predictions: list[Prediction]
    cut: int


class Layer(NamedTuple):
    """A fitted linear layer in NumPy. Calling it on `[E, inputs]` features returns `[E, answers]` scores."""

    weight: Floats  # [answers, inputs]
    bias: Floats  # [answers]

    def __call__(self, features: Any) -> Floats:
        return np.asarray(features @ self.weight.T + self.bias, dtype=np.float32)

    def calibrated(self, decider: Decider) -> "Layer":
        """Return the layer that gives calibrated logits or, for regression, a number on the labels' scale."""
        if isinstance(decider, ClassDecider):
            return Layer(self.weight / decider.temperature, decider.calibrated(self.bias))
        assert isinstance(decider, NumberDecider)
        return Layer(self.weight * decider.unit, self.bias * decider.unit + decider.centre)


class Estimator(ABC):
    """A model that answers one task's rows with NumPy logits.

    Attributes:
        decider: How its logits become predictions. Calibration replaces it.
        device: Where torch runs it, or None if it needs no torch.
    """

    decider: Decider
    device: "torch.device | None" = None

    @abstractmethod
    def scores(self, examples: Sequence[Example], batch_size: int | None = None) -> tuple[Floats, int]:
        """Return the logits for `examples`, `[E, answers]`, and how many of them were truncated."""

    def infer(self, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
        """Return the prediction for each of `examples`, and how many were truncated."""
        if not examples:
            return Inferred([], 0)
        scores, cut = self.scores(examples, batch_size)
        return Inferred(self.decider.predictions(scores, examples), cut)

    @abstractmethod
    def fit_features(self, examples: Sequence[Example]) -> Any:
        """Return what a final linear layer reads of the training rows, `[E, inputs]`, dense or sparse."""

    @abstractmethod
    def set_layer(self, layer: Layer) -> None:
        """Make `layer`, which was fitted on `fit_features`, the final linear layer."""

    @abstractmethod
    def trained_values(self) -> int:
        """Return the number of trained scalar values."""

    @abstractmethod
    def save(self, path: Path, recipe: Recipe) -> None:
        """Write the weights that prediction needs, as a safetensors file."""

    def for_task(self, task: str) -> Self:
        """Return a view that answers another of the tasks that the model learned."""
        return self

    def count_cut(self, examples: Sequence[Example]) -> int:
        """Return how many of `examples` are truncated to the length limit, without running the model."""
        return 0

    def report(self, figures: Json, warnings: list[Notice], *, with_parts: bool) -> None:  # noqa: B027
        """Add the backbone's figures and warnings about the rows so far, and those of the parts if asked."""


class Standalone(Estimator):
    """An estimator that needs no torch. A readout with the trait `own_backbone` builds one.

    It is made from the readout's options and the task.
    """

    @abstractmethod
    def fit(self, rows: Split, recipe: Recipe, protocol: Protocol) -> None:
        """Learn the training rows, and note in `protocol` how they were used."""

    @abstractmethod
    def load(self, path: Path) -> None:
        """Read what `save` wrote, and refuse a damaged file."""
