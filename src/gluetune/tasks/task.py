"""The types for a task, its examples and its predictions, which benchmarks and users' tables share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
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
    """A range of characters in one text field, from `start` up to but not including `end`."""

    field: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a task: its text fields, its label if it has one, and what else some tasks need."""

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
    #: If a field joins several of a table's columns, the length of each of the row's cells that has text.
    cell_lengths: tuple[int, ...] = ()

    @property
    def cells(self) -> list[str]:
        """The texts of the fields, where one that joins several columns is taken apart again."""
        if not self.cell_lengths:
            return list(self.fields.values())
        text = " ".join(filter(None, self.fields.values()))
        starts = accumulate((length + 1 for length in self.cell_lengths), initial=0)
        return [text[start : end - 1] for start, end in pairwise(starts)]

    @property
    def is_blank(self) -> bool:
        """Whether none of the text fields has a visible character."""
        return not any(map(VISIBLE_CHARACTER.search, self.fields.values()))

    def noting(self, **notes: Any) -> "Example":
        """Return a copy of the example with these entries added to its `notes`."""
        return replace(self, notes={**(self.notes or {}), **notes})

    def note(self, key: str, default: Any = None) -> Any:
        """Return the entry of `notes` under `key`, or `default` if there is none."""
        return (self.notes or {}).get(key, default)


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's answer for one row, with its confidence and the probability of each label.

    A predicted number has no confidence and no probabilities. For a blank text, `prediction` is None.
    """

    prediction: Label
    confidence: float | None = None
    probabilities: Mapping[str, float] | None = None


#: The answer to a blank text. Such rows are never scored, so nothing that reads labels meets it.
NO_ANSWER = Prediction(cast(Label, None))
#: What a run saves for a scored row whose reply held no answer. Every metric counts it as wrong.
UNPARSED = "(unparsed)"


@dataclass(frozen=True)
class Prompt:
    """A template that puts a task to a language model, and the answers that stand for the labels.

    Both are written in the notation of `gluetune.tasks.templates`.
    """

    template: str
    #: The verbalizer: one template per class, or per entry of `values`. A lone one is rendered per choice.
    answers: tuple[str, ...]
    #: For a number, the value that each answer stands for, ascending.
    values: tuple[float, ...] = ()
    #: `contrast` is cross-entropy over the answers' scores; `gold` the LM loss on the right answer.
    loss: Literal["contrast", "gold"] = "contrast"


@dataclass(frozen=True)
class Reading:
    """The options that a training table was read with, kept so that later tables are read the same way."""

    #: The class that each number, or each position of a vector counted from 0, stood for.
    numbering: Mapping[str, str] = field(default_factory=dict)
    #: What `--skip-label` and `--separator` were.
    skipped_labels: tuple[str, ...] = ()
    separator: str | None = None


@dataclass(frozen=True)
class Task:
    """Declares a task: its text fields, its kind of answer, its classes, its metrics and its prompts.

    It is plain data, so that a run can store the task that it learned.
    """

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
    #: The field to truncate first when a row is too long. With None, the longest field is truncated.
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
        """Whether this is a table's task from a stored run that is too old to have recorded `reading`.

        That release read neither annotation tools' formats nor vectors of labels.
        """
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
        """Return the names of the possible answers to `example`, in the order of a model's scores."""
        return example.choices if self.kind == "entity" else self.classes

    def has_decisions_to_fit(self, metric: str | None) -> bool:
        """Return whether tuning thresholds or class weights could raise the task's score by `metric`.

        It is always false for benchmarks, which keep their usual protocol.
        """
        weighted = self.kind == "class" and metric not in (None, "accuracy")
        return bool(self.columns) and (weighted or self.kind == "multilabel")
