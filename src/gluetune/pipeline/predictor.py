"""A model that is ready to load, and one that is loaded and answers rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gluetune.analysis.averaging import EnsembleAverage
from gluetune.core.estimator import Estimator, Inferred
from gluetune.core.memory import Device
from gluetune.messages import Notice
from gluetune.pipeline.language_models.prompted_model import PromptedModel
from gluetune.pipeline.threshold import Threshold
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import PinnedModel, Privacy, Protocol
from gluetune.tasks.matching import TaskMapping
from gluetune.tasks.task import NO_ANSWER, Example, Task

if TYPE_CHECKING:
    from gluetune.pipeline.exported import OnnxModel


@dataclass(frozen=True)
class Predictor:
    """A loaded model or ensemble, which answers a task's rows with that task's label names."""

    #: One, or an ensemble's.
    models: Sequence[Estimator]
    recipe: Recipe
    match: TaskMapping
    batch_size: int | None
    average: EnsembleAverage | None = None
    #: A language model that answers in place of `models`. It may give `NO_ANSWER`.
    prompted: PromptedModel | None = None
    #: An ONNX export that answers in place of `models`.
    exported: "OnnxModel | None" = None

    @property
    def _answering(self) -> "Sequence[Estimator | PromptedModel | OnnxModel]":
        return [other] if (other := self.prompted or self.exported) else self.models

    @property
    def device(self) -> Device:
        return next((model.device for model in self._answering if model.device), None)

    def notices(self) -> list[Notice]:
        """Return the backbones' warnings about the rows predicted so far, such as unknown words."""
        warnings = self.prompted.notices() if self.prompted else []
        for model in self.models:
            model.report({}, warnings, with_parts=False)
        return list(dict.fromkeys(warnings))

    def unless_blank(self, examples: Sequence[Example]) -> Inferred:
        """Predict as a call does, but give no answer for a row that has no text."""
        answered = self([example for example in examples if not example.is_blank])
        answers = iter(answered.predictions)
        return answered._replace(
            predictions=[NO_ANSWER if row.is_blank else next(answers) for row in examples]
        )

    def __call__(self, examples: Sequence[Example]) -> Inferred:
        rows = [self.match.example(example) for example in examples]
        each, cuts = zip(*(model.infer(rows, self.batch_size) for model in self._answering), strict=True)
        predictions = self.average(each) if self.average else each[0]
        return Inferred(list(map(self.match.prediction, predictions)), max(cuts))


@dataclass(frozen=True)
class OpenModel:
    """A model whose metadata has been read, and whose weights have not."""

    #: The task that a user's table is read as. None lets the table say.
    table_task: Task | None
    #: Loads the model, ready for rows of the given task.
    predictor: Callable[[Task], Predictor]
    backbone: PinnedModel | None
    protocol: Protocol = field(default_factory=Protocol)
    metric: str | None = None
    plugin_hashes: dict[str, str] = field(default_factory=dict)
    privacy: Privacy | None = None
    #: Whether it is known to need no torch.
    standalone: bool = False
    #: Whether it is a T5 that is taken to have learned the task's usual prompt.
    answers_in_words: bool = False
    #: Only a language model that has no task yet has this. It gives the model one, with its demonstrations.
    for_task: Callable[[Task, Sequence[Example]], "OpenModel"] | None = None
    #: A predictor answers every row. Whatever hands answers to users applies this to them.
    threshold: Threshold = field(default_factory=Threshold)
