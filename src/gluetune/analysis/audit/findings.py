"""The problems that an audit finds in rows, and the table in which a person reviews them."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from gluetune.analysis.grouping import grouped
from gluetune.tasks.task import Example, Label, Task

#: The kinds of problem, with the most serious first.
Problem = Literal["wrong_label", "conflict", "typo", "leak", "group_leak", "duplicate", "rare_class"]
PROBLEMS: tuple[Problem, ...] = get_args(Problem)


class Row(NamedTuple):
    """An example, with the name of the split that it belongs to."""

    split: str
    example: Example


class Finding(NamedTuple):
    """One problem with one row."""

    row: Row
    problem: Problem
    #: The row that it repeats or contradicts.
    other: Row | None = None
    suggestion: Label | None = None
    #: From 0 to 1. It ranks rows, and is not a probability.
    doubt: float | None = None


def review_sheet(task: Task, findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Return a table with a line per problem row, sorted by doubt and then by the problem's seriousness."""
    ordered = sorted(findings, key=lambda finding: (-(finding.doubt or 0), PROBLEMS.index(finding.problem)))
    by_row = grouped(ordered, lambda finding: (finding.row.split, finding.row.example.id))
    return [_review_line(task, row_findings) for row_findings in by_row.values()]


def _review_line(task: Task, findings: list[Finding]) -> dict[str, Any]:
    """Combine all the findings about one row into a line of the review table."""
    split, example = findings[0].row
    doubt = findings[0].doubt
    other = next((finding.other for finding in findings if finding.other), None)
    return {
        "id": example.id,
        "split": split,
        **{name: example.fields[name] for name in task.fields},
        "label": example.label,
        "suggested_label": next((each.suggestion for each in findings if each.suggestion is not None), None),
        "doubt": None if doubt is None else round(doubt, 4),
        "problem": tuple(finding.problem for finding in findings),
        "other_split": other.split if other else None,
        "other_id": other.example.id if other else None,
    }
