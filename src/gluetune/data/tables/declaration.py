"""The `Task` that a table amounts to."""

from collections.abc import Sequence

from gluetune.data.tables.layout import Columns
from gluetune.tasks.task import Kind, Prompt, Task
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
    )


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
