"""Building one `Dataset` from the tables of its splits, or streaming one of them for prediction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gluetune.data.dataset import Dataset, Split
from gluetune.data.tables import column_roles
from gluetune.data.tables.classes import chosen_classes, with_positive
from gluetune.data.tables.column_roles import Columns
from gluetune.data.tables.declaration import declare_table, text_fields
from gluetune.data.tables.examples import drop_incomplete, has_text, make_examples, usable_ids
from gluetune.data.tables.formats import find_format
from gluetune.data.tables.guessing import check_text
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.label_cells import LabelCells
from gluetune.data.tables.options import TableOptions, listed, skipped_labels
from gluetune.data.tables.schema_inference import infer_schema, schema_for_model
from gluetune.data.tables.table import Table, join
from gluetune.data.tables.values import label_key
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice, first_few, log
from gluetune.tasks.task import Example, Task

_USUAL_SPLITS = ("train", "validation", "test")


class _Loaded(NamedTuple):
    """One split in memory: the roles of its columns, and its label cells, which also hold its table."""

    columns: Columns
    labels: LabelCells


@dataclass(frozen=True)
class SplitTables:
    """The tables of a data set's splits, which are read with the same columns and the same classes."""

    name: str
    #: For each split, a function that starts reading its table.
    chunks: Mapping[str, Callable[[], Iterator[Table]]]
    options: TableOptions
    #: The task that a model learned, which these tables must fit.
    like: Task | None = None

    def __post_init__(self) -> None:
        """Refuse a model whose task no table can express, or a `--kind` that contradicts it."""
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
        """Infer the task, or take `like`, and return it with the splits. The arguments are `open_dataset`'s.

        To infer the task, the train, validation and test splits are all read now, so that it has every class.
        """
        primary = self._primary_split()
        table = self._in_its_format(join(self.chunks[primary]()))
        columns = self._primary_columns(table, labels=labels)
        loaded = {primary: self._loaded(table, columns, columns.get("label", ()))}
        if self.like is None:
            if labels and "text_pair" not in columns and not listed(self.options.get("text")):
                check_text(table, columns["text"][0])
            others = [split for split in _USUAL_SPLITS if split in self.chunks and split != primary]
            loaded |= {split: self._load(split, columns) for split in others}
            cells = [part.labels for part in loaded.values()]
            schema = infer_schema(cells, self.options)
            task, notices = declare_table(self.name, schema, cells, columns, self.options)
        else:
            schema, task, notices = None, self.like, []
        if labels:
            task = with_positive(task, self.options.get("positive"))
        _log_inferred(table, columns, task if labels and self.like is None else None)

        def read(split: str) -> Split:
            """Convert one split's rows into examples, leaving out those without a text or a label."""
            # Once the dataset has a split's examples, its rows can be freed.
            found, cells = loaded.pop(split) if split in loaded else self._load(split, columns)
            notices.extend(cells.table.notices)
            if not cells.labelled:
                examples = list(make_examples(cells.table, found, task.fields, keep=keep))
                return Split(split, examples, len(examples))
            split_schema = schema or schema_for_model(task, cells, self.options)
            answers = split_schema.read(cells)
            notices.extend(split_schema.check_known(cells, answers, allow=allow_unknown))
            rows = make_examples(cells.table, found, task.fields, answers, keep=keep)
            examples, skipped, left_out = drop_incomplete(cells, rows, answers)
            notices.extend(left_out)
            return Split(split, examples, len(examples), skipped)

        scored = self._scored(columns if labels else self._label_hint(table))
        return Dataset(task, {split: partial(read, split) for split in self.chunks}, (scored,), notices)

    def stream(
        self, split: str | None, warn: Callable[[Notice], None]
    ) -> Iterator[tuple[Example, dict[str, Any]]]:
        """Yield each row of a split as an unlabelled example and as its original cells.

        The columns' roles are decided from the first chunk, and `warn` is called with each warning about the
        file.
        """
        if split is None:
            several = len(self.chunks) > 1
            split = self._scored(self._label_hint(self._head(self._primary_split())) if several else {})
        if split not in self.chunks:
            raise unknown("split", split, self.chunks)
        chunks = self.chunks[split]()
        first = next(chunks)
        export_format = find_format(first)
        head = export_format.applied(first) if export_format else first
        columns = self._primary_columns(head, labels=False)
        fields = self.like.fields if self.like else text_fields(columns)
        _log_inferred(head, columns, None)

        def rows(chunks: Iterator[Table]) -> Iterator[tuple[Example, dict[str, Any]]]:
            start = 0
            for chunk in chunks:
                for notice in chunk.notices:
                    warn(notice)
                examples = make_examples(
                    export_format.read(chunk) if export_format else chunk, columns, fields, start=start
                )
                for example, row in zip(examples, chunk.rows, strict=True):
                    yield example, dict(zip(chunk.columns, row, strict=True))
                start += len(chunk)

        return rows(chain([first], chunks))

    def _primary_split(self) -> str:
        """Return the split that columns are inferred from: `train` or, for a trained model, `validation`."""
        preferred = ("validation", "train") if self.like else ("train", "validation")
        return next(split for split in (*preferred, *self.chunks) if split in self.chunks)

    def _head(self, split: str) -> Table:
        """Read only the first chunk of a split."""
        return self._in_its_format(next(self.chunks[split]()))

    def _in_its_format(self, table: Table) -> Table:
        """Interpret a table as a labelling tool's export if it is one, unless the run predates that."""
        if (export_format := find_format(table)) is None:
            return table
        learned = self.like.columns.get("label", ()) if self.like and self.like.predates_reading else ()
        if not learned or not all(map(table.find, learned)):
            return export_format.applied(table)
        message = (
            f"{table.name} is in a known format ({export_format.name}), but the run is from a version that "
            f"read its {learned[0]!r} column as it stands, and so that is done here. Train again to read the "
            "format."
        )
        return replace(table, notices=[*table.notices, Notice("format_ignored", message)])

    def _load(self, split: str, known: Columns) -> _Loaded:
        """Read a further split, looking for the columns that are `known` from the primary one."""
        table = self._in_its_format(join(self.chunks[split]()))
        label = column_roles.recall_label(table, self.options, known) if "label" in known else ()
        return self._loaded(table, self._inputs(table, known), label)

    def _loaded(self, table: Table, columns: Columns, label: tuple[str, ...]) -> _Loaded:
        """Pair a table's columns with its label cells, noting which rows have any text."""
        fields = self.like.fields if self.like else text_fields(columns)
        with_text = has_text(table, [column for field in fields for column in columns[field]])
        return _Loaded(columns, replace(self._label_cells(table, label), has_text=with_text))

    def _label_cells(self, table: Table, label: tuple[str, ...]) -> LabelCells:
        """Return a table's label cells, skipping the labels that training or `--skip-label` left out."""
        classes = self.like.classes if self.like else chosen_classes(self.options)
        remembered = self.like.reading.skipped_labels if self.like and self.like.reading else ()
        skipped = frozenset(map(label_key, (*remembered, *skipped_labels(self.options))))
        return LabelCells(table, label, skipped, classes)

    def _inputs(self, table: Table, known: Columns | None) -> dict[str, tuple[str, ...]]:
        """Find a table's text, id and group columns. An `id` column that has repeats is not used."""
        fields = self.like.fields if self.like else text_fields(known) if known else None
        columns = column_roles.find_inputs(table, self.options, fields, known)
        if not usable_ids(table, columns, insist=self.options.get("id") is not None):
            columns.pop("id", None)
        return columns

    def _primary_columns(self, table: Table, *, labels: bool) -> Columns:
        """Find the columns of the primary split, including the label's if `labels` is set."""
        known = self.like.columns if self.like else None
        columns = self._inputs(table, known)
        if labels:
            columns["label"] = column_roles.find_label(table, self.options, columns, known or {})
        return columns

    def _label_hint(self, table: Table) -> Columns:
        """Find the columns with the label's, or none if that fails, in order to choose the default split."""
        try:
            return self._primary_columns(table, labels=True)
        except UsageError:
            return {}

    def _scored(self, known: Columns) -> str:
        """Return the split to score by default: validation or test if it has labels, or else train."""
        if len(self.chunks) > 1:
            for split in (split for split in ("validation", "test") if split in self.chunks):
                head = self._head(split)
                if self._label_cells(head, column_roles.recall_label(head, self.options, known)).labelled:
                    return split
        return "train" if "train" in self.chunks else self._primary_split()


def _log_inferred(table: Table, columns: Columns, task: Task | None) -> None:
    """Log which columns are read and, if a `task` was inferred, its kind and classes."""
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
