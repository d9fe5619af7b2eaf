"""Building the `Task` for a table, once its columns and classes are known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gluetune.data.tables.cells import as_text
from gluetune.data.tables.classes import chosen_classes, lookalike_notices, usual_positive
from gluetune.data.tables.column_roles import Columns
from gluetune.data.tables.delimited import parse_separator
from gluetune.data.tables.label_cells import LabelCells
from gluetune.data.tables.labels import LabelSchema
from gluetune.data.tables.missing import doubtful_marks
from gluetune.data.tables.options import TableOptions, skipped_labels
from gluetune.data.tables.table import NoLabel
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.tasks.task import Kind, Prompt, Reading, Task
from gluetune.tasks.templates import MASK, literal

_METRIC = {"class": "accuracy", "multilabel": "macro_f1", "number": "spearman"}


def text_fields(columns: Columns) -> tuple[str, ...]:
    """Return the names of a task's text fields, which depend on whether it has a second text."""
    return ("text", "text_pair") if "text_pair" in columns else ("text",)


def declare(
    name: str, kind: Kind, classes: tuple[str, ...], columns: Columns, values: Sequence[float] = ()
) -> Task:
    """Build the task of a table, with the default metric and prompts for its kind.

    Args:
        name: The task's name.
        kind: `class`, `multilabel` or `number`.
        classes: The class names, in order.
        columns: The table's columns for each role.
        values: The labels of a `number` task, which set its bounds.
    """
    fields = text_fields(columns)
    return Task(
        name=name,
        kind=kind,
        fields=fields,
        metrics=(_METRIC[kind],),
        inputs=tuple(f"{{{field}}}" for field in fields),
        classes=classes,
        bounds=(min(values), max(values)) if values else None,
        prompts=_prompts(classes, paired=len(fields) == 2) if kind == "class" and classes else {},
        columns=dict(columns),
        reading=Reading(),
    )


def declare_table(
    name: str, schema: LabelSchema, splits: Sequence[LabelCells], columns: Columns, options: TableOptions
) -> tuple[Task, list[Notice]]:
    """Build a table's task, including how its labels were read and which class is positive.

    Args:
        splits: The label cells of each split, starting with the one that is trained on.

    Returns:
        The task, and warnings about class names that look like mistakes.
    """
    primary = splits[0]
    if primary.columns and not primary.labelled:
        raise UsageError(
            "missing_label",
            f"{primary.table.name}: no row has a label in {primary.columns[0]!r}. Name another column with "
            "--label, or use `gluetune predict` for rows without labels.",
        )
    labels = [schema.by_value(cells) if cells.labelled else {} for cells in splits]
    values = [label for found in labels for label in found.values() if isinstance(label, float)]
    task = declare(name, schema.kind, schema.classes, columns, values)

    chosen, declared, separator = chosen_classes(options), primary.declared_classes, options.get("separator")
    reading = Reading(
        numbering=schema.numbering or {str(number): name for number, name in enumerate(declared)},
        skipped_labels=skipped_labels(options),
        separator=parse_separator(separator) if separator else None,
    )
    counts = Counter[str]()
    for value, label in labels[0].items():
        if not isinstance(label, NoLabel):
            names = label if isinstance(label, tuple) else [as_text(label)]
            counts.update(dict.fromkeys(names, primary.counts[value]))
    positive = None
    if task.positive_class is not None:
        usual = usual_positive(task.classes, counts, numbered=bool(declared))
        positive = task.classes[1] if chosen else usual
    notices = lookalike_notices(task) + doubtful_marks(primary.table.name, counts, (*chosen, *declared))
    return replace(task, reading=reading, positive=positive), notices


def _prompts(classes: tuple[str, ...], *, paired: bool) -> dict[str, Prompt]:
    """Build a default prompt for each kind of model, with the class names as the verbalizer."""
    targets = tuple(map(literal, classes))
    words = tuple(f" {target}" for target in targets)
    opening = "{text} {text_pair} It was" if paired else "{text} It was"
    source = "text1: {text} text2: {text_pair}" if paired else "text: {text}"
    return {
        "masked": Prompt(f"{opening}{MASK}.", words),
        "causal": Prompt(opening, words),
        "seq2seq": Prompt(source, targets, loss="gold"),
    }
