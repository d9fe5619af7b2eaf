"""The `Task` that a table amounts to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gluetune.data.tables.cells import as_text
from gluetune.data.tables.classes import chosen_classes, lookalike_notices, usual_positive
from gluetune.data.tables.delimited import parse_separator
from gluetune.data.tables.label_cells import LabelCells
from gluetune.data.tables.labels import Scheme
from gluetune.data.tables.layout import Columns
from gluetune.data.tables.missing import doubtful_marks
from gluetune.data.tables.options import TableOptions, skipped_labels
from gluetune.data.tables.table import NoLabel
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.tasks.task import Kind, Prompt, Reading, Task
from gluetune.tasks.templates import MASK, literal

_METRIC = {"class": "accuracy", "multilabel": "macro_f1", "number": "spearman"}


def text_fields(columns: Columns) -> tuple[str, ...]:
    return ("text", "text_pair") if "text_pair" in columns else ("text",)


def declare(
    name: str, kind: Kind, classes: tuple[str, ...], columns: Columns, values: Sequence[float] = ()
) -> Task:
    """`values` are the labels of a `number` task."""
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
    name: str, scheme: Scheme, splits: Sequence[LabelCells], columns: Columns, options: TableOptions
) -> tuple[Task, list[Notice]]:
    """Return the task of `splits`, of which the first is learned from, and warnings about its classes."""
    lead = splits[0]
    if lead.columns and not lead.labelled:
        raise UsageError(
            "missing_label",
            f"{lead.table.name}: no row has a label in {lead.columns[0]!r}. Name another column with "
            "--label, or use `gluetune predict` for rows without labels.",
        )
    labels = [scheme.by_value(cells) if cells.labelled else {} for cells in splits]
    values = [label for each in labels for label in each.values() if isinstance(label, float)]
    task = declare(name, scheme.kind, scheme.classes, columns, values)

    chosen, declared, separator = chosen_classes(options), lead.declared_classes, options.get("separator")
    reading = Reading(
        numbering=scheme.numbering or {str(number): name for number, name in enumerate(declared)},
        skipped_labels=skipped_labels(options),
        separator=parse_separator(separator) if separator else None,
    )
    counts = Counter[str]()
    for value, label in labels[0].items():
        if not isinstance(label, NoLabel):
            names = label if isinstance(label, tuple) else [as_text(label)]
            counts.update(dict.fromkeys(names, lead.counts[value]))
    positive = None
    if task.positive_class is not None:
        positive = (
            task.classes[1] if chosen else usual_positive(task.classes, counts, numbered=bool(declared))
        )
    notices = lookalike_notices(task) + doubtful_marks(lead.table.name, counts, (*chosen, *declared))
    return replace(task, reading=reading, positive=positive), notices


def _prompts(classes: tuple[str, ...], *, paired: bool) -> dict[str, Prompt]:
    targets = tuple(map(literal, classes))
    words = tuple(f" {target}" for target in targets)
    opening = "{text} {text_pair} It was" if paired else "{text} It was"
    return {
        "masked": Prompt(f"{opening}{MASK}.", words),
        "causal": Prompt(opening, words),
        "seq2seq": Prompt(
            "text1: {text} text2: {text_pair}" if paired else "text: {text}", targets, loss="gold"
        ),
    }
