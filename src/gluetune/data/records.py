"""A benchmark's rows become examples here, whichever source they came from.

A record is one row in the hub's shape. The official files are read into the same shape, so the two
sources cannot drift apart.
"""

from collections.abc import Callable, Iterable
from typing import Any

from gluetune.data import spans
from gluetune.data.tables.cells import has_half_character
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import Example, Label, Span, Task

Record = dict[str, Any]

#: The diagnostic sets' category columns.
CATEGORIES = ("lexical-semantics", "predicate-argument-structure", "logic", "knowledge")

#: What a row of the wrong shape raises when it is taken apart.
MALFORMED = (KeyError, TypeError, ValueError)

_HIDDEN = (None, "", -1)
_SHOWN = 3


class Faults:
    """What was wrong with the rows of one source."""

    def __init__(self, source: str, unit: str) -> None:
        self._source = source
        self._unit = unit
        self._skipped: list[str] = []
        self._unaligned: list[str] = []

    def skip(self, number: int, error: Exception) -> None:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        self._skipped.append(f"{self._unit} {number}: {reason}")

    def unaligned(self, row_id: str, phrase: str) -> None:
        self._unaligned.append(f"idx {row_id}: {phrase!r}")

    def notices(self) -> list[Notice]:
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
        detail = f" ({_first_few(self._skipped)})" if self._skipped else ""
        return UsageError(
            "bad_data", f"{self._source} has no usable rows{detail}. Replace it with the official file."
        )


def _first_few(items: list[str]) -> str:
    return first_few(items, _SHOWN, "; ")


def to_examples(
    task: Task, records: Iterable[tuple[int, Record]], faults: Faults, *, need_labels: bool
) -> list[Example]:
    """Convert numbered records, leaving out those that `faults` is told about."""
    read_label = _label_reader(task)
    read_particulars = _PARTICULARS.get(task.name, _plain)
    examples: dict[str, Example] = {}
    for number, record in records:
        try:
            label = read_label(record)
            if label is None and need_labels:
                raise ValueError("it has no label")
            fields = {name: _text(record, name) for name in task.fields}
            example = Example(fields=fields, label=label, **read_particulars(record, faults))
            if example.id in examples:
                raise ValueError(f"an earlier row has the id {example.id}")
            examples[example.id] = example
        except MALFORMED as error:
            faults.skip(number, error)
    if not examples:
        raise faults.nothing_usable()
    return list(examples.values())


def _text(record: Record, name: str) -> str:
    text = record[name]
    if not isinstance(text, str):
        raise ValueError(f"its {name} is {text!r}, not text")
    if has_half_character(text):
        raise ValueError(f"its {name} has half of a character")
    return text


def _label_reader(task: Task) -> Callable[[Record], Label | None]:
    if task.kind == "entity":
        return lambda record: tuple(sorted(set(record.get("answers") or ()))) or None
    if task.bounds is not None:
        bounds = task.bounds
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
    if written in _HIDDEN:
        return None
    value = round(float(written), 5)  # The hub stores float32, in which 3.8 is 3.79999995.
    if not bounds[0] <= value <= bounds[1]:
        raise ValueError(f"its score {written} is outside {bounds[0]:g} to {bounds[1]:g}")
    return value


# Each function below gives what an `Example` has besides its fields and label.


def _plain(record: Record, faults: Faults) -> dict[str, Any]:
    return {"id": str(record["idx"])}


def _diagnostic(record: Record, faults: Faults) -> dict[str, Any]:
    tags = {column: _text(record, column) for column in CATEGORIES if record.get(column)}
    return {"id": str(record["idx"]), "tags": tags or None}


def _minimal_pair(record: Record, faults: Faults) -> dict[str, Any]:
    # Rows 2k and 2k + 1 are a pair. Despite its name, `pair_id` differs in every row.
    return {"id": str(record["idx"]), "group": str(int(record["idx"]) // 2)}


def _copa(record: Record, faults: Faults) -> dict[str, Any]:
    if record["question"] not in ("cause", "effect"):
        raise ValueError(f"its question {record['question']!r} is neither cause nor effect")
    return {"id": str(record["idx"]), "choices": (record["choice1"], record["choice2"])}


def _multirc(record: Record, faults: Faults) -> dict[str, Any]:
    idx = record["idx"]
    return {
        "id": str(idx["answer"]),
        "group": str(idx["paragraph"]),
        "tags": {"question": str(idx["question"])},
    }


def _record(record: Record, faults: Faults) -> dict[str, Any]:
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


def _wic(record: Record, faults: Faults) -> dict[str, Any]:
    # `word` is a lemma, so only the offsets can say where it stands.
    marked = tuple(Span(f"sentence{n}", record[f"start{n}"], record[f"end{n}"]) for n in (1, 2))
    for field, start, end in marked:
        if not 0 <= start < end <= len(record[field]):
            raise ValueError(f"characters {start} to {end} are not inside its {field}")
    return {"id": str(record["idx"]), "spans": marked}


def _wsc(record: Record, faults: Faults) -> dict[str, Any]:
    row_id, text = str(record["idx"]), record["text"]
    marked = []
    for span in ("span1", "span2"):
        word_index, phrase = record[f"{span}_index"], record[f"{span}_text"]
        found = spans.align(text, word_index, phrase)
        if found is None:
            faults.unaligned(row_id, phrase)
            found = spans.words_at(text, word_index, max(1, len(phrase.split())))
        marked.append(Span("text", *found))
    return {"id": row_id, "spans": tuple(marked)}


_PARTICULARS = {
    "glue/ax": _diagnostic,
    "superglue/axb": _diagnostic,
    "superglue/axg": _minimal_pair,
    "superglue/copa": _copa,
    "superglue/multirc": _multirc,
    "superglue/record": _record,
    "superglue/wic": _wic,
    "superglue/wsc": _wsc,
}
