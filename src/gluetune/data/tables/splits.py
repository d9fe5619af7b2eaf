"""One task from the tables of its splits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gluetune.data.dataset import Dataset, Split
from gluetune.data.tables import layout
from gluetune.data.tables.classes import lookalikes, with_positive
from gluetune.data.tables.declaration import declare, text_fields
from gluetune.data.tables.examples import count_rows, drop_incomplete, make_examples, usable_ids
from gluetune.data.tables.labels import LabelCells, Scheme, chosen_kind, infer_scheme, scheme_like
from gluetune.data.tables.layout import Columns
from gluetune.data.tables.options import TableOptions, listed
from gluetune.data.tables.reading import join
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice, first_few, log
from gluetune.tasks.task import Example, Task

#: The name of a lone table's only split.
ALL = "all"
_USUAL_SPLITS = ("train", "validation", "test")


class _Loaded(NamedTuple):
    columns: Columns
    labels: LabelCells


@dataclass(frozen=True)
class SplitTables:
    name: str
    #: For each split, a function that starts reading its table.
    pieces: Mapping[str, Callable[[], Iterator[Table]]]
    options: TableOptions
    #: The task that a model learned, which these tables must fit.
    like: Task | None = None

    def __post_init__(self) -> None:
        if self.like is None:
            return
        if self.like.kind in ("choice", "entity") or any("|marked" in text for text in self.like.inputs):
            raise UsageError(
                "not_a_table_task",
                f"The model learned {self.like.name}, whose rows have choices or marked words, which a table "
                "cannot give. Name the benchmark, and put your rows in its official layout under --data-dir.",
            )
        if (kind := chosen_kind(self.options)) not in (None, self.like.kind):
            raise UsageError(
                "wrong_kind", f"The model's kind of answer is {self.like.kind}, so leave out --kind {kind}."
            )

    def dataset(self, *, labels: bool, keep: Sequence[str]) -> Dataset:
        """Without `like`, the usual splits are read at once, so that the task has all their classes."""
        lead = self._lead()
        table = join(self.pieces[lead]())
        columns = self._lead_columns(table, labels=labels)
        loaded = {lead: _Loaded(columns, self._label_cells(table, columns.get("label", ())))}
        if self.like is None:
            others = [split for split in _USUAL_SPLITS if split in self.pieces and split != lead]
            loaded |= {split: self._load(split, columns) for split in others}
            cells = [each.labels for each in loaded.values()]
            scheme = infer_scheme(cells, self.options)
            task = self._declare(scheme, cells, columns)
            notices = _class_notices(task)
        else:
            scheme, task, notices = None, self.like, []
        if labels:
            task = with_positive(task, self.options.get("positive"))
        _tell(table, columns, task if labels and self.like is None else None)

        def read(split: str) -> Split:
            # Once the dataset has a split's examples, its rows can be freed.
            rows = loaded.pop(split, None) or self._load(split, columns)
            reading = scheme or scheme_like(task, rows.labels, self.options)
            examples, skipped = _examples(rows, task, reading, keep, notices)
            return Split(split, examples, len(examples), skipped)

        scored = self._scored(columns if labels else self._label_hint(table))
        return Dataset(task, {split: partial(read, split) for split in self.pieces}, (scored,), notices)

    def stream(self, split: str | None) -> Iterator[tuple[Example, dict[str, Any]]]:
        """Every row of a split, unlabelled, with its own cells. Ids are judged by the first piece."""
        if split is None:
            several = len(self.pieces) > 1
            split = self._scored(self._label_hint(next(self.pieces[self._lead()]())) if several else {})
        if split not in self.pieces:
            raise unknown("split", split, self.pieces)
        pieces = self.pieces[split]()
        first = next(pieces)
        columns = self._lead_columns(first, labels=False)
        _tell(first, columns, None)
        return _streamed(
            chain([first], pieces), columns, self.like.fields if self.like else text_fields(columns)
        )

    def _lead(self) -> str:
        """The split that the columns are inferred from. A trained model has no need of `train`."""
        preferred = ("validation", "train") if self.like else ("train", "validation")
        return next(split for split in (*preferred, *self.pieces) if split in self.pieces)

    def _load(self, split: str, known: Columns) -> _Loaded:
        table = join(self.pieces[split]())
        label = layout.recall_label(table, self.options, known) if "label" in known else ()
        return _Loaded(self._inputs(table, known), self._label_cells(table, label))

    def _label_cells(self, table: Table, columns: tuple[str, ...]) -> LabelCells:
        return LabelCells(table, columns, listed(self.options.get("skip_label")))

    def _inputs(self, table: Table, known: Columns | None) -> dict[str, tuple[str, ...]]:
        fields = self.like.fields if self.like else text_fields(known) if known else None
        columns = layout.find_inputs(table, self.options, fields, known)
        if not usable_ids(table, columns, insist=self.options.get("id") is not None):
            columns.pop("id", None)
        return columns

    def _lead_columns(self, table: Table, *, labels: bool) -> Columns:
        known = self.like.columns if self.like else None
        columns = self._inputs(table, known)
        if labels:
            columns["label"] = layout.find_label(table, self.options, columns, known or {})
        return columns

    def _label_hint(self, table: Table) -> Columns:
        """Where labels are not read, their column still decides which split is the default."""
        try:
            return self._lead_columns(table, labels=True)
        except UsageError:
            return {}

    def _scored(self, known: Columns) -> str:
        """The first of validation and test that has labels, else train."""
        if len(self.pieces) > 1:
            for split in (split for split in ("validation", "test") if split in self.pieces):
                head = next(self.pieces[split]())
                if LabelCells(head, layout.recall_label(head, self.options, known)).counts:
                    return split
        return "train" if "train" in self.pieces else self._lead()

    def _declare(self, scheme: Scheme, splits: list[LabelCells], columns: Columns) -> Task:
        lead = splits[0]
        if lead.columns and not lead.counts:
            raise UsageError(
                "missing_label",
                f"{lead.table.name}: no row has a label in {lead.columns[0]!r}. "
                "Name another column with --label.",
            )
        labels = chain.from_iterable(map(scheme.read, splits)) if scheme.kind == "number" else ()
        values = [label for label in labels if isinstance(label, float)]
        return declare(self.name, scheme.kind, scheme.classes, columns, values)


def _class_notices(task: Task) -> list[Notice]:
    if not (groups := lookalikes(task.classes)):
        return []
    listing = first_few((" and ".join(map(repr, group)) for group in groups), between="; ")
    message = (
        f"{task.name} has classes with nearly the same name: {listing}. "
        "If they are one class, correct the labels; --classes merges those that differ only in letter case."
    )
    return [Notice("similar_labels", message)]


def _examples(
    rows: _Loaded, task: Task, scheme: Scheme, keep: Sequence[str], notices: list[Notice]
) -> tuple[list[Example], frozenset[str]]:
    """The usable rows, and the ids of the others."""
    columns, cells = rows
    table = cells.table
    every = list(make_examples(table, columns, task.fields, scheme.read(cells), keep=keep))
    if not cells.counts:
        return every, frozenset()
    examples, dropped = drop_incomplete(table, every)
    notices += dropped
    if task.kind == "multilabel":
        blank = [number for number, value in zip(table.row_numbers, cells.values, strict=True) if value == ""]
        if blank:
            kept = count_rows(blank, "with a blank label")
            notices.append(Notice("blank_label", f"{table.name}: kept {kept}, as having none of the labels."))
    skipped = {row.id for row in every} - {row.id for row in examples} if dropped else ()
    return examples, frozenset(skipped)


def _streamed(
    pieces: Iterator[Table], columns: Columns, fields: Sequence[str]
) -> Iterator[tuple[Example, dict[str, Any]]]:
    start = 0
    for piece in pieces:
        for example, row in zip(make_examples(piece, columns, fields, start=start), piece.rows, strict=True):
            yield example, dict(zip(piece.columns, row, strict=True))
        start += len(piece)


def _tell(table: Table, columns: Columns, task: Task | None) -> None:
    """Say what was inferred."""
    notes = f" ({', '.join(table.notes)})" if table.notes else ""
    roles = ", ".join(
        f"{role} from {first_few(map(repr, names), between=' + ')}" for role, names in columns.items()
    )
    log.info(f"Reading {table.name}{notes}: {roles}.")
    if task is None:
        return
    if task.bounds:
        answer = f"a number from {task.bounds[0]:g} to {task.bounds[1]:g}"
    else:
        amount = "one" if task.kind == "class" else "any"
        answer = f"{amount} of {len(task.classes):,} classes ({first_few(task.classes)})"
    log.info(f"Each row's answer is {answer}: --kind {task.kind}.")
