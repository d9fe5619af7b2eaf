"""Finds duplicate texts, conflicting labels, and leakage between splits."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from gluetune.analysis.audit.findings import Finding, Problem, Row
from gluetune.analysis.grouping import grouped
from gluetune.analysis.terms import folded
from gluetune.data.duplicates import row_hashes
from gluetune.data.tables.folders import ALL
from gluetune.messages import Notice
from gluetune.tasks.task import Label, Task

_MESSAGES = {
    "duplicate": "repeat the text of an earlier row, so those texts count more than once.",
    "conflict": "have a text that also occurs under another label. Choose one label for it.",
    "leak": "have a text that is also in {other}, which can inflate scores. Remove them from one side.",
    "group_leak": "belong to a group that is also in {other}, which can inflate scores. "
    "Move each group to one side.",
}
#: The warning codes that differ from the names of their problems.
_CODES = {"duplicate": "duplicates", "conflict": "conflicting_labels"}


def check_duplicates(
    task: Task, rows: Sequence[Row], by_text: Sequence[Sequence[Row]]
) -> tuple[list[Finding], list[Notice]]:
    """Find duplicates, conflicting labels and leaks, and return them with warnings that count them.

    Args:
        task: The task that the rows belong to.
        rows: The rows of all the splits. A leak is blamed on the split that comes later.
        by_text: The same rows, as `rows_by_text` groups them.
    """
    findings = [finding for copies in by_text if len(copies) > 1 for finding in _repeats(copies)]
    if task.columns and len({row.split for row in rows}) > 1:
        # These are the near-copies that `train` would leave out of its score.
        hashes = row_hashes([row.example for row in rows]).labelled_template.tolist()
        exact = {id(finding.row.example) for finding in findings if finding.problem == "leak"}
        findings += [leak for leak in _leaks(rows, hashes, "leak") if id(leak.row.example) not in exact]
    # Benchmarks number their groups afresh in each split, so only a table's groups can be compared.
    if "group" in task.columns:
        findings += _leaks(rows, [row.example.group for row in rows], "group_leak")
    counts = Counter(
        (each.problem, each.row.split, each.other.split if each.other and "leak" in each.problem else None)
        for each in findings
    )
    notices = []
    for (problem, split, other), n in sorted(counts.items()):
        where = task.name if split == ALL else split
        message = f"{n:,} row(s) of {where} {_MESSAGES[problem].format(other=other)}"
        notices.append(Notice(_CODES.get(problem, problem), message))
    return findings, notices


def rows_by_text(task: Task, rows: Sequence[Row]) -> list[list[Row]]:
    """Group the rows that have the same text, ignoring letter case, spacing and Unicode form."""

    def text_key(row: Row) -> Hashable:
        texts = (" ".join(folded(row.example.fields[name]).split()) for name in task.fields)
        return *texts, row.example.choices, row.example.spans

    return list(grouped(rows, text_key).values())


def _repeats(rows: Sequence[Row]) -> Iterator[Finding]:
    """Yield the leaks, duplicates and label conflicts among rows that all have the same text.

    The first row counts as the original, and the rest as its copies.
    """
    first_in: dict[str, Row] = {}
    first_with: dict[Label, Row] = {}
    for row in rows:
        if row.split != rows[0].split:
            yield Finding(row, "leak", rows[0])
        if (first := first_in.setdefault(row.split, row)) is not row:
            yield Finding(row, "duplicate", first)
        if row.example.label is not None:
            first_with.setdefault(row.example.label, row)
    if len(first_with) > 1:
        for row in rows:
            if row.example.label is not None:
                other = next(other for label, other in first_with.items() if label != row.example.label)
                yield Finding(row, "conflict", other)


def _leaks(rows: Sequence[Row], keys: Sequence[Hashable], problem: Problem) -> Iterator[Finding]:
    """Yield a finding for each row whose key first occurred in another split. A key of None never counts."""
    first_with: dict[Hashable, Row] = {}
    for row, key in zip(rows, keys, strict=True):
        if key is not None and first_with.setdefault(key, row).split != row.split:
            yield Finding(row, problem, first_with[key])
