"""From label cells to labels. Each distinct value is interpreted once, however many rows have it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

from gluetune.data.tables import kinds
from gluetune.data.tables.cells import as_number, as_text
from gluetune.data.tables.classes import ordered, parse_classes
from gluetune.data.tables.kinds import Raw
from gluetune.data.tables.layout import FALSE, TRUE
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError, unknown
from gluetune.messages import first_few, log
from gluetune.tasks.task import Kind, Label, Task

_QUOTED_NAME = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+)""")
# A list as pandas and NumPy print one into a CSV file.
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?>{_QUOTED_NAME.pattern})[,\s]*+)*\]")
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class LabelCells:
    """The label cells of one table. An unlabelled table has no `columns`."""

    table: Table
    columns: tuple[str, ...]
    #: The labels that `--skip-label` names.
    skip: tuple[str | int, ...] = ()

    @cached_property
    def values(self) -> list[Raw]:
        skipped = {_class_name(_name(label)).casefold() for label in self.skip}
        return [
            "" if isinstance(value, str) and _class_name(value).casefold() in skipped else value
            for value in self._written()
        ]

    def _written(self) -> list[Raw]:
        if len(self.columns) == 1:
            cells = self.table.cells(self.columns[0])
            trimmed = {cell: _raw(cell) for cell in {cell for cell in cells if isinstance(cell, str)}}
            return [trimmed[cell] if isinstance(cell, str) else _raw(cell) for cell in cells]
        rows = zip(*map(self.table.cells, self.columns), strict=True)
        return [self._flagged(index, row) for index, row in enumerate(rows)] or [""] * len(self.table)

    @cached_property
    def counts(self) -> Counter[Raw]:
        counts = Counter(self.values)
        del counts[""]
        # Test sets hide their labels as -1.
        return Counter() if set(counts) == {"-1"} else counts

    def place(self, value: Raw) -> str:
        return self.table.place(self.values.index(value))

    def _flagged(self, index: int, row: Sequence[Any]) -> Raw:
        marks = dict(zip(self.columns, (as_text(cell).strip().casefold() for cell in row), strict=True))
        for column, mark in marks.items():
            if mark not in TRUE and mark not in FALSE:
                raise UsageError(
                    "bad_label",
                    f"{self.table.place(index)}: {column!r} is {mark[:40]!r}, but with a column per label "
                    "each must be 0 or 1. Correct it, or name one column with --label.",
                )
        return tuple(column for column, mark in marks.items() if mark in TRUE) if any(marks.values()) else ""


def _raw(cell: Any) -> Raw:
    if isinstance(cell, list | tuple):
        return tuple(name for item in cell if (name := _name(item)))
    text = _name(cell)
    if _PRINTED_LIST.fullmatch(text):
        return _raw(["".join(groups) for groups in _QUOTED_NAME.findall(text)])
    return text


def _name(cell: Any) -> str:
    """Names that differ in nothing visible are one name."""
    return normalize("NFC", as_text(cell)).replace("\xa0", " ").strip().strip("\u200b\ufeff")


def _class_name(text: str) -> str:
    """pandas writes the class 1 as `1.0` once its column has a blank."""
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


@dataclass(frozen=True)
class Scheme:
    """How label cells are to be read."""

    kind: Kind
    classes: tuple[str, ...] = ()
    #: Class names for labels that the table only numbers.
    numbered: Mapping[str, str] | None = None
    #: Whose classes these are, if not the table's own.
    owner: str = "--classes"

    def read(self, cells: LabelCells) -> list[Label | None]:
        """A label for each row; None where there is none."""
        if not cells.counts:
            return [None] * len(cells.table)
        interpret = self._interpreter(cells)
        labels = {value: interpret(value) for value in cells.counts}
        if self.kind == "multilabel":
            labels[""] = ()
        return [labels.get(value) for value in cells.values]

    def _interpreter(self, cells: LabelCells) -> Callable[[Raw], Label | None]:
        if self.kind == "number":
            _refuse_thousands(cells)
            return lambda value: _number(value, cells)
        spellings = {_class_name(_name(name)).casefold(): name for name in self.classes}
        spellings |= {name: name for name in self.classes}
        position = {name: index for index, name in enumerate(self.classes)}
        names_in = _name_reader(self.kind, cells)

        def match(name: str, value: Raw) -> str:
            name = (self.numbered or {}).get(name, name)
            if (found := spellings.get(name) or spellings.get(name.casefold())) is None:
                remedy = "name the numbers in order with --classes" if name.isdecimal() else "remove the row"
                raise UsageError(
                    "unknown_label",
                    f"{cells.place(value)}: {unknown('label', name, self.classes)} "
                    f"The classes come from {self.owner}. Correct the label, or {remedy}.",
                )
            return found

        def interpret(value: Raw) -> Label | None:
            found = sorted({match(name, value) for name in names_in(value)}, key=position.__getitem__)
            if self.kind == "multilabel":
                return tuple(found)
            if len(found) > 1:
                raise UsageError(
                    "several_labels",
                    f"{cells.place(value)} has {len(found)} labels, but the task takes one per row. "
                    "Keep one, or train with --kind multilabel.",
                )
            return found[0] if found else None

        return interpret


def _name_reader(kind: Kind, cells: LabelCells) -> Callable[[Raw], list[str]]:
    delimiter = kinds.find_delimiter(cells.counts)

    def names_in(value: Raw) -> list[str]:
        whole = isinstance(value, str) and kind == "class"
        return [
            _class_name(name) for name in ([str(value)] if whole else kinds.split_labels(value, delimiter))
        ]

    return names_in


def _number(value: Raw, cells: LabelCells) -> float | None:
    number = as_number(value) if isinstance(value, str) else None
    if number is None and str(value).casefold() not in kinds.NOT_AVAILABLE:
        raise UsageError(
            "bad_label",
            f"{cells.place(value)}: the label {value!r:.40} is not a number. "
            "Correct it, or train with --kind class.",
        )
    return number


def _refuse_thousands(cells: LabelCells) -> None:
    """`1,234` is read as a decimal only if another value shows that the column has decimal commas."""
    commas = [value for value in cells.counts if isinstance(value, str) and "," in value]
    unclear = [value for value in commas if _THOUSANDS.fullmatch(value)]
    if unclear and not any(
        value.count(",") == 1 and "." not in value for value in set(commas) - set(unclear)
    ):
        raise UsageError(
            "ambiguous_number",
            f"{cells.place(unclear[0])}: the comma in {unclear[0]!r} could mark thousands or decimals. "
            "Save the column without thousands separators, and with decimal points.",
        )


def chosen_kind(options: TableOptions) -> Kind | None:
    if (option := options.get("kind")) is None:
        return None
    for kind in kinds.KINDS:
        if kind == option:
            return kind
    raise unknown("kind", option, kinds.KINDS)


def infer_scheme(splits: Sequence[LabelCells], options: TableOptions) -> Scheme:
    """One scheme for all the splits, of which the first is the one to learn from."""
    lead = splits[0]
    counts = sum((cells.counts for cells in splits), Counter[Raw]())
    declared = lead.table.declared_classes.get(lead.columns[0], ()) if lead.columns else ()
    chosen = parse_classes(option) if (option := options.get("classes")) else ()
    kind = chosen_kind(options)
    if kind is None and counts:
        single = all(isinstance(value, str) for value in counts)
        kind = "class" if declared and single else kinds.infer_kind(lead.table.name, lead.columns[0], counts)
    if kind == "number":
        if chosen:
            raise UsageError(
                "bad_classes",
                f"The labels of {lead.table.name} are read as numbers. Drop --classes, or add --kind class.",
            )
        return Scheme(kind)
    kind = kind or "class"
    found = _names(kind, splits)
    if chosen:
        return Scheme(kind, chosen, _numbering(found, chosen))
    if len(lead.columns) > 1:
        return Scheme(kind, lead.columns)
    return Scheme(kind, declared + ordered(found - {_class_name(_name(name)) for name in declared}))


def scheme_like(like: Task, cells: LabelCells, options: TableOptions) -> Scheme:
    """Labels match a model's classes by name. Numbers stand for names only if `--classes` says so."""
    numbered = None
    if like.kind != "number" and (option := options.get("classes")):
        numbered = _numbering(_names(like.kind, [cells]), parse_classes(option))
    return Scheme(like.kind, like.classes, numbered, owner="the model")


def _names(kind: Kind, splits: Sequence[LabelCells]) -> set[str]:
    found: set[str] = set()
    for cells in splits:
        found.update(*map(_name_reader(kind, cells), cells.counts))
    return found


def _numbering(found: set[str], classes: tuple[str, ...]) -> dict[str, str] | None:
    if not found or found & set(classes) or not all(re.fullmatch(r"-?\d+", name) for name in found):
        return None
    numbers = ordered(found) if len(found) == len(classes) else tuple(map(str, range(len(classes))))
    numbering = dict(zip(numbers, classes, strict=True))
    shown = first_few(f"{number} as {name}" for number, name in numbering.items())
    log.info(f"Reading label {shown.removesuffix('.')}.")
    return numbering
