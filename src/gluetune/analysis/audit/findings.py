"""What is found wrong with a row, and the sheet in which a person reviews it."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from gluetune.analysis.grouping import grouped
from gluetune.tasks.task import Example, Label, Task

#: The gravest first.
Problem = Literal["wrong_label", "conflict", "typo", "leak", "group_leak", "duplicate", "rare_class"]
PROBLEMS: tuple[Problem, ...] = get_args(Problem)


class Row(NamedTuple):
    split: str
    example: Example


class Finding(NamedTuple):
    row: Row
    problem: Problem
    #: The row that it repeats or contradicts.
    other: Row | None = None
    suggestion: Label | None = None
    #: From 0 to 1. It ranks rows, and is not a probability.
    doubt: float | None = None


def review_sheet(task: Task, findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """One line for each row that has a problem: the most doubtful labels first, then by problem."""
    ordered = sorted(findings, key=lambda each: (-(each.doubt or 0), PROBLEMS.index(each.problem)))
    by_row = grouped(ordered, lambda each: (each.row.split, each.row.example.id))
    return [_line(task, own) for own in by_row.values()]


def _line(task: Task, findings: list[Finding]) -> dict[str, Any]:
    split, example = findings[0].row
    doubt = findings[0].doubt
    other = next((each.other for each in findings if each.other), None)
    return {
        "id": example.id,
        "split": split,
        **{name: example.fields[name] for name in task.fields},
        "label": example.label,
        "suggested_label": next((each.suggestion for each in findings if each.suggestion is not None), None),
        "doubt": None if doubt is None else round(doubt, 4),
        "problem": tuple(each.problem for each in findings),
        "other_split": other.split if other else None,
        "other_id": other.example.id if other else None,
    }
