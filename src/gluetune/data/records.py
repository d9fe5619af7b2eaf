"""Converting a benchmark's records into examples.

A record is one row with the hub's columns. The official files are read into the same form, so the two sources
cannot drift apart.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from string import punctuation
from typing import Any

from gluetune.data.tables.cells import has_lone_surrogate
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import Example, Label, Span, Task

Record = dict[str, Any]

#: The diagnostic sets' category columns.
CATEGORIES = ("lexical-semantics", "predicate-argument-structure", "logic", "knowledge")

#: What a row of the wrong shape raises when it is taken apart.
MALFORMED = (KeyError, TypeError, ValueError)

_HIDDEN = (None, "", -1)
_first_few = partial(first_few, most=3, between="; ")


class RowProblems:
    """Collects the malformed rows of one file, so that they are reported in one warning.

    `source` names the file in messages, and `unit` is `line` or `row`.
    """

    def __init__(self, source: str, unit: str) -> None:
        self._source = source
        self._unit = unit
        self._skipped: list[str] = []
        self._unaligned: list[str] = []

    def skip(self, number: int, error: Exception) -> None:
        """Note that row `number` is left out because of `error`."""
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        self._skipped.append(f"{self._unit} {number}: {reason}")

    def unaligned(self, row_id: str, phrase: str) -> None:
        """Note that a row marks a phrase that its text does not contain."""
        self._unaligned.append(f"idx {row_id}: {phrase!r}")

    def notices(self) -> list[Notice]:
        """Return a warning for each kind of problem that was noted."""
        notices = []
        if self._skipped:
            message = f"Skipped {len(self._skipped):,} malformed row(s) of {self._source}"
            notices.append(Notice("malformed_rows", f"{message} ({_first_few(self._skipped)})."))
        if self._unaligned:
            message = (
                f"{len(self._unaligned):,} phrase(s) of {self._source} do not occur in their text "
                f"({_first_few(self._unaligned)}). The words at the given index are marked instead."
            )
            notices.append(Notice("unaligned_spans", message))
        return notices

    def nothing_usable(self) -> UsageError:
        """Build the error for a file in which every row was skipped."""
        detail = f" ({_first_few(self._skipped)})" if self._skipped else ""
        return UsageError(
            "bad_data", f"{self._source} has no usable rows{detail}. Replace it with the official file."
        )


def to_examples(
    task: Task, records: Iterable[tuple[int, Record]], problems: RowProblems, *, need_labels: bool
) -> list[Example]:
    """Convert records into examples, and refuse a file that has no usable one.

    Args:
        task: Says which columns are the texts, and what the labels may be.
        records: Each record with its number in the file.
        problems: Is told of each malformed record, which is left out.
        need_labels: Whether a record without a label counts as malformed.
    """
    read_label = _label_reader(task)
    read_extras = _EXTRA_ATTRIBUTES.get(task.name, lambda record, problems: {})
    examples: dict[str, Example] = {}
    for number, record in records:
        try:
            label = read_label(record)
            if label is None and need_labels:
                raise ValueError("it has no label")
            fields = {name: _text(record, name) for name in task.fields}
            extras: dict[str, Any] = {"id": str(record["idx"]), **read_extras(record, problems)}
            example = Example(fields=fields, label=label, **extras)
            if example.id in examples:
                raise ValueError(f"an earlier row has the id {example.id}")
            examples[example.id] = example
        except MALFORMED as error:
            problems.skip(number, error)
    if not examples:
        raise problems.nothing_usable()
    return list(examples.values())


def _text(record: Record, name: str) -> str:
    """Return a record's text field, and raise `ValueError` if it is not a valid string."""
    text = record[name]
    if not isinstance(text, str):
        raise ValueError(f"its {name} is {text!r}, not text")
    if has_lone_surrogate(text):
        raise ValueError(f"its {name} has half of a character")
    return text


def _label_reader(task: Task) -> Callable[[Record], Label | None]:
    """Return a function that reads a record's label, which gives None if a test set hides it."""
    if task.kind == "entity":
        return lambda record: tuple(sorted(set(record.get("answers") or ()))) or None
    if (bounds := task.bounds) is not None:
        return lambda record: _number(record.get("label"), bounds)

    # A class is written as its name, as its position in the hub's order, or as a JSON boolean.
    names: dict[str, str | None] = dict.fromkeys(map(str, _HIDDEN))
    for position, name in enumerate(task.classes):
        names[name] = names[str(position)] = name

    def read(record: Record) -> str | None:
        written = str(record.get("label"))
        if written not in names:
            raise ValueError(f"its label {written!r} is none of {', '.join(task.classes)}")
        return names[written]

    return read


def _number(written: Any, bounds: tuple[float, float]) -> float | None:
    """Parse a regression label, and raise `ValueError` if it is outside `bounds`."""
    if written in _HIDDEN:
        return None
    value = round(float(written), 5)  # The hub stores float32, in which 3.8 is 3.79999995.
    if not bounds[0] <= value <= bounds[1]:
        raise ValueError(f"its score {written} is outside {bounds[0]:g} to {bounds[1]:g}")
    return value


# Each function below returns the attributes of an `Example` that are particular to one benchmark.


def _diagnostic(record: Record, problems: RowProblems) -> dict[str, Any]:
    tags = {column: _text(record, column) for column in CATEGORIES if record.get(column)}
    return {"tags": tags or None}


def _minimal_pair(record: Record, problems: RowProblems) -> dict[str, Any]:
    # Rows 2k and 2k + 1 are a pair. Despite its name, `pair_id` differs in every row.
    return {"group": str(int(record["idx"]) // 2)}


def _copa(record: Record, problems: RowProblems) -> dict[str, Any]:
    if record["question"] not in ("cause", "effect"):
        raise ValueError(f"its question {record['question']!r} is neither cause nor effect")
    return {"choices": (record["choice1"], record["choice2"])}


def _multirc(record: Record, problems: RowProblems) -> dict[str, Any]:
    idx = record["idx"]
    tags = {"question": str(idx["question"])}
    return {"id": str(idx["answer"]), "group": str(idx["paragraph"]), "tags": tags}


def _record(record: Record, problems: RowProblems) -> dict[str, Any]:
    """Return a ReCoRD query's id, its passage as the group, and the passage's entities as the choices."""
    # The hub's `entities` column is an unordered set, so the order comes from the spans.
    mentions = record["entity_spans"]
    if isinstance(mentions, dict):  # Versions of `datasets` differ: a struct of lists, or a list of structs.
        by_start = sorted(zip(mentions["start"], mentions["text"], strict=True))
    else:
        by_start = sorted((mention["start"], mention["text"]) for mention in mentions)
    if not by_start:
        raise ValueError("its passage has no entities")
    return {
        "id": str(record["idx"]["query"]),
        "group": str(record["idx"]["passage"]),
        "choices": tuple(dict.fromkeys(text for _, text in by_start)),
    }


def _wic(record: Record, problems: RowProblems) -> dict[str, Any]:
    """Return the span of the target word in each of WiC's two sentences."""
    # `word` is a lemma, so only the offsets can say where it stands.
    marked = tuple(Span(f"sentence{n}", record[f"start{n}"], record[f"end{n}"]) for n in (1, 2))
    for field, start, end in marked:
        if not 0 <= start < end <= len(record[field]):
            raise ValueError(f"characters {start} to {end} are not inside its {field}")
    return {"spans": marked}


def _wsc(record: Record, problems: RowProblems) -> dict[str, Any]:
    """Return the spans of WSC's noun phrase and pronoun."""
    row_id, text = str(record["idx"]), record["text"]
    marked = []
    for span in ("span1", "span2"):
        word_index, phrase = record[f"{span}_index"], record[f"{span}_text"]
        found = _find_phrase(text, word_index, phrase)
        if found is None:
            problems.unaligned(row_id, phrase)
            found = _word_span(text, word_index, max(1, len(phrase.split())))
        marked.append(Span("text", *found))
    return {"spans": tuple(marked)}


_EXTRA_ATTRIBUTES = {
    "glue/ax": _diagnostic,
    "superglue/axb": _diagnostic,
    "superglue/axg": _minimal_pair,
    "superglue/copa": _copa,
    "superglue/multirc": _multirc,
    "superglue/record": _record,
    "superglue/wic": _wic,
    "superglue/wsc": _wsc,
}


def _find_phrase(text: str, word_index: int, phrase: str) -> tuple[int, int] | None:
    """Return the start and end of the occurrence of `phrase` that is nearest to word `word_index`, or None.

    WSC's phrases differ from its texts in case, white space and outer punctuation, and an index can be one
    word off, so neither the phrase nor the index is enough alone.
    """
    words = phrase.strip().strip(punctuation).split()
    if not words:
        return None
    pattern = r"(?<!\w)" + r"\s+".join(map(re.escape, words)) + r"(?!\w)"
    expected, _ = _word_span(text, word_index, 1)
    occurrences = (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))
    return min(occurrences, key=lambda span: abs(span[0] - expected), default=None)


def _word_span(text: str, word_index: int, count: int) -> tuple[int, int]:
    """Return the start and end of `count` words from `word_index` on, which is clamped to the text."""
    words = text.split(" ")
    first = max(0, min(word_index, len(words) - 1))
    start = sum(len(word) + 1 for word in words[:first])
    return start, start + len(" ".join(words[first : first + count]))
