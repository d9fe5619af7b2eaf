"""One task from the tables of its splits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gluetune.data.dataset import Dataset, Split
from gluetune.data.tables import layout
from gluetune.data.tables.classes import chosen_classes, with_positive
from gluetune.data.tables.declaration import declare_table, text_fields
from gluetune.data.tables.examples import drop_incomplete, has_text, make_examples, usable_ids
from gluetune.data.tables.folders import ALL
from gluetune.data.tables.formats.known import find_format
from gluetune.data.tables.guessing import check_text
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.label_cells import LabelCells
from gluetune.data.tables.layout import Columns
from gluetune.data.tables.options import TableOptions, listed, skipped_labels
from gluetune.data.tables.schemes import infer_scheme, scheme_like
from gluetune.data.tables.table import Table, join
from gluetune.data.tables.values import label_key
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice, first_few, log
from gluetune.tasks.task import Example, Task

__all__ = ["ALL", "SplitTables"]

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

    def dataset(self, *, labels: bool, keep: Sequence[str], allow_unknown: bool = False) -> Dataset:
        """Without `like`, the usual splits are read at once, so that the task has all their classes."""
        lead = self._lead()
        table = self._in_its_format(join(self.pieces[lead]()))
        columns = self._lead_columns(table, labels=labels)
        loaded = {lead: self._loaded(table, columns, columns.get("label", ()))}
        if self.like is None:
            if labels and "text_pair" not in columns and not listed(self.options.get("text")):
                check_text(table, columns["text"][0])
            others = [split for split in _USUAL_SPLITS if split in self.pieces and split != lead]
            loaded |= {split: self._load(split, columns) for split in others}
            cells = [each.labels for each in loaded.values()]
            scheme = infer_scheme(cells, self.options)
            task, notices = declare_table(self.name, scheme, cells, columns, self.options)
        else:
            scheme, task, notices = None, self.like, []
        if labels:
            task = with_positive(task, self.options.get("positive"))
        _tell(table, columns, task if labels and self.like is None else None)

        def read(split: str) -> Split:
            # Once the dataset has a split's examples, its rows can be freed.
            found, cells = loaded.pop(split) if split in loaded else self._load(split, columns)
            notices.extend(cells.table.notices)
            if not cells.labelled:
                every = list(make_examples(cells.table, found, task.fields, keep=keep))
                return Split(split, every, len(every))
            reading = scheme or scheme_like(task, cells, self.options)
            answers = reading.read(cells)
            notices.extend(reading.check_known(cells, answers, allow=allow_unknown))
            rows = make_examples(cells.table, found, task.fields, answers, keep=keep)
            examples, skipped, left_out = drop_incomplete(cells, rows, answers)
            notices.extend(left_out)
            return Split(split, examples, len(examples), skipped)

        scored = self._scored(columns if labels else self._label_hint(table))
        return Dataset(task, {split: partial(read, split) for split in self.pieces}, (scored,), notices)

    def stream(
        self, split: str | None, warn: Callable[[Notice], None]
    ) -> Iterator[tuple[Example, dict[str, Any]]]:
        """Yield every row of a split, unlabelled, with its own cells. The first piece decides the columns."""
        if split is None:
            several = len(self.pieces) > 1
            split = self._scored(self._label_hint(self._head(self._lead())) if several else {})
        if split not in self.pieces:
            raise unknown("split", split, self.pieces)
        pieces = self.pieces[split]()
        first = next(pieces)
        form = find_format(first)
        head = form.applied(first) if form else first
        columns = self._lead_columns(head, labels=False)
        fields = self.like.fields if self.like else text_fields(columns)
        _tell(head, columns, None)

        def rows(pieces: Iterator[Table]) -> Iterator[tuple[Example, dict[str, Any]]]:
            start = 0
            for piece in pieces:
                for notice in piece.notices:
                    warn(notice)
                examples = make_examples(form.read(piece) if form else piece, columns, fields, start=start)
                for example, row in zip(examples, piece.rows, strict=True):
                    yield example, dict(zip(piece.columns, row, strict=True))
                start += len(piece)

        return rows(chain([first], pieces))

    def _lead(self) -> str:
        """The split that the columns are inferred from. A trained model has no need of `train`."""
        preferred = ("validation", "train") if self.like else ("train", "validation")
        return next(split for split in (*preferred, *self.pieces) if split in self.pieces)

    def _head(self, split: str) -> Table:
        return self._in_its_format(next(self.pieces[split]()))

    def _in_its_format(self, table: Table) -> Table:
        if (form := find_format(table)) is None:
            return table
        learned = self.like.columns.get("label", ()) if self.like and self.like.predates_reading else ()
        if not learned or not all(map(table.find, learned)):
            return form.applied(table)
        message = (
            f"{table.name} is in a known format ({form.name}), but the run is from a version that read its "
            f"{learned[0]!r} column as it stands, and so that is done here. Train again to read the format."
        )
        return replace(table, notices=[*table.notices, Notice("format_ignored", message)])

    def _load(self, split: str, known: Columns) -> _Loaded:
        table = self._in_its_format(join(self.pieces[split]()))
        label = layout.recall_label(table, self.options, known) if "label" in known else ()
        return self._loaded(table, self._inputs(table, known), label)

    def _loaded(self, table: Table, columns: Columns, label: tuple[str, ...]) -> _Loaded:
        fields = self.like.fields if self.like else text_fields(columns)
        with_text = has_text(table, [column for field in fields for column in columns[field]])
        return _Loaded(columns, replace(self._label_cells(table, label), has_text=with_text))

    def _label_cells(self, table: Table, label: tuple[str, ...]) -> LabelCells:
        classes = self.like.classes if self.like else chosen_classes(self.options)
        return LabelCells(table, label, frozenset(map(label_key, self._skipped_labels())), classes)

    def _skipped_labels(self) -> tuple[str, ...]:
        remembered = self.like.reading.skipped_labels if self.like and self.like.reading else ()
        return (*remembered, *skipped_labels(self.options))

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
                head = self._head(split)
                if self._label_cells(head, layout.recall_label(head, self.options, known)).labelled:
                    return split
        return "train" if "train" in self.pieces else self._lead()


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
        shown = first_few(repr(name) if "," in name else name for name in task.classes)
        answer = f"{amount} of {len(task.classes):,} classes ({shown})"
    log.info(f"Each row's answer is {answer}: --kind {task.kind}.")
    if task.positive_class is not None:
        log.info(f"Precision, recall and F1 are those of {task.positive_class!r} (--positive).")
