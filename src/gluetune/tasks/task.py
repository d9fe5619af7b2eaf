"""A task, its examples and the answers to them. A benchmark and a user's table both become these."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

Kind = Literal["class", "multilabel", "number", "choice", "entity"]

# class, choice: a class's name. multilabel: the names that apply. number: the value.
# entity: as a gold label, every accepted string; as a prediction, one string.
Label = str | float | tuple[str, ...]

#: The metrics that are about one of two classes.
OF_POSITIVE_CLASS = frozenset({"precision", "recall", "f1", "f1a"})

#: Anything but white space, zero-width characters, direction marks and soft hyphens.
VISIBLE_CHARACTER = re.compile(r"[^\s\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


class Span(NamedTuple):
    """Characters `start` to `end` (exclusive) of a field."""

    field: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    fields: Mapping[str, str]
    label: Label | None = None
    #: Rows of one group (a passage, a minimal pair, a customer) are split and resampled together.
    group: str | None = None
    #: The texts to choose among, in `choice` and `entity` tasks.
    choices: tuple[str, ...] = ()
    #: The words that the question is about, in WiC and WSC.
    spans: tuple[Span, ...] = ()
    #: What scoring needs besides the label: MultiRC's question, a diagnostic's categories.
    tags: Mapping[str, str] | None = None
    #: Among the training rows of several tasks, the one that this row is from.
    task: str | None = None
    #: The text's binary parse, in the notation of `gluetune.tasks.trees`.
    parse: str | None = None
    #: What a method has worked out for a training row, such as a teacher's answer.
    notes: Mapping[str, Any] | None = None

    @property
    def is_blank(self) -> bool:
        return not any(map(VISIBLE_CHARACTER.search, self.fields.values()))

    def noting(self, **notes: Any) -> "Example":
        return replace(self, notes={**(self.notes or {}), **notes})

    def note(self, key: str, default: Any = None) -> Any:
        return (self.notes or {}).get(key, default)


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's answer. A number has no confidence and no probabilities.

    For a blank text, `prediction` is None.
    """

    prediction: Label
    confidence: float | None = None
    probabilities: Mapping[str, float] | None = None


#: The answer to a blank text. Such rows are never scored, so nothing that reads labels meets it.
NO_ANSWER = Prediction(cast(Label, None))


@dataclass(frozen=True)
class Prompt:
    """How a language model is asked, in the notation of `gluetune.tasks.templates`."""

    template: str
    #: One template per class, or per entry of `values`. A lone one is rendered once per choice.
    answers: tuple[str, ...]
    #: For a number, the value that each answer stands for, ascending.
    values: tuple[float, ...] = ()
    #: `contrast` is cross-entropy over the answers' scores; `gold` the LM loss on the right answer.
    loss: Literal["contrast", "gold"] = "contrast"


@dataclass(frozen=True)
class Reading:
    """How a table was read in training, beyond its columns and its kind, so that others are read alike."""

    #: The class that each number, or each position of a vector counted from 0, stood for.
    numbering: Mapping[str, str] = field(default_factory=dict)
    #: What `--skip-label` and `--separator` were.
    skipped_labels: tuple[str, ...] = ()
    separator: str | None = None


@dataclass(frozen=True)
class Task:
    """Plain data, so that a run can store the task that it learned."""

    name: str
    kind: Kind
    fields: tuple[str, ...]
    #: The headline score is the mean of these.
    metrics: tuple[str, ...]
    #: One or two templates: the segments that a model with a new head reads.
    inputs: tuple[str, ...]
    #: Label names, in the order of a model's outputs.
    classes: tuple[str, ...] = ()
    #: The lowest and highest value of a number.
    bounds: tuple[float, float] | None = None
    #: The field that overlong text loses first. With none, the longest field does.
    cuttable: str | None = None
    #: The training rows include phrases of one another, as in SST-2, so a random hold-out would leak.
    has_phrases: bool = False
    #: By the kind of language model: `masked`, `causal` or `seq2seq`.
    prompts: Mapping[str, Prompt] = field(default_factory=dict)
    #: For a user's table, the columns that each field was read from.
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The fields below do not change what a model learns, so they have no part in equality or in the
    # `repr` that cached stages are keyed by.
    #: The positive one of two classes, where None means the second.
    positive: str | None = field(default=None, compare=False, repr=False)
    reading: Reading | None = field(default=None, compare=False, repr=False)

    @property
    def predates_reading(self) -> bool:
        """Whether the task is a table's, stored by a version that knew neither tools' formats nor vectors."""
        return bool(self.columns) and self.reading is None

    @property
    def positive_class(self) -> str | None:
        """The class that precision, recall and F1 are about. Only a task of two classes has one."""
        if self.kind != "class" or len(self.classes) != 2:
            return None
        return self.positive or self.classes[1]

    def positive_class_for(self, metrics: Iterable[str]) -> str | None:
        """Return the positive class if any of the named metrics is about it, so that it can be shown."""
        return None if OF_POSITIVE_CLASS.isdisjoint(metrics) else self.positive_class

    def answers(self, example: Example) -> tuple[str, ...]:
        """The names of the answers open to `example`, in the order of a model's scores."""
        return example.choices if self.kind == "entity" else self.classes

    def has_decisions_to_fit(self, metric: str | None) -> bool:
        """Whether thresholds or class weights could raise the score. Benchmarks keep their usual protocol."""
        weighted = self.kind == "class" and metric not in (None, "accuracy")
        return bool(self.columns) and (weighted or self.kind == "multilabel")
