"""Rows that share a text: duplicates, conflicting labels, and leaks between splits."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence

from gluetune.analysis.audit.findings import Finding, Row
from gluetune.analysis.terms import folded
from gluetune.data.dataset import Split
from gluetune.data.duplicates import row_hashes
from gluetune.data.tables.splits import ALL
from gluetune.messages import Notice
from gluetune.tasks.task import Label, Task

_MESSAGES = {
    "duplicate": (
        "duplicates",
        "{n:,} row(s) of {split} repeat the text of an earlier row, so those texts count more than once.",
    ),
    "conflict": (
        "conflicting_labels",
        "{n:,} row(s) of {split} have a text that also occurs under another label. Settle on one.",
    ),
    "leak": (
        "leak",
        "{n:,} row(s) of {split} have a text that is also in {other}, which can inflate scores. "
        "Remove them from one side.",
    ),
    "group_leak": (
        "group_leak",
        "{n:,} row(s) of {split} belong to a group that is also in {other}, which can inflate scores. "
        "Move each group to one side.",
    ),
}


def check_repeats(
    task: Task, splits: Sequence[Split], by_text: Sequence[Sequence[Row]]
) -> tuple[list[Finding], list[Notice]]:
    findings = [finding for rows in by_text if len(rows) > 1 for finding in _repeats(rows)]
    if task.columns:
        findings += _near_copies(
            splits, {id(each.row.example) for each in findings if each.problem == "leak"}
        )
    # Benchmarks number their groups afresh in each split, so only a table's can be compared.
    if "group" in task.columns:
        findings += _shared_groups(splits)
    counts = Counter(
        (each.problem, each.row.split, each.other.split if each.other and "leak" in each.problem else None)
        for each in findings
    )
    notices = []
    for (problem, split, other), n in sorted(counts.items()):
        code, message = _MESSAGES[problem]
        notices.append(
            Notice(code, message.format(n=n, split=task.name if split == ALL else split, other=other))
        )
    return findings, notices


def rows_by_text(task: Task, splits: Sequence[Split]) -> list[list[Row]]:
    """For each distinct text, its rows in order. Case, spacing and Unicode form make no difference."""
    found: dict[Hashable, list[Row]] = {}
    for split in splits:
        for example in split.examples:
            texts = (" ".join(folded(example.fields[name]).split()) for name in task.fields)
            found.setdefault((*texts, example.choices, example.spans), []).append(Row(split.name, example))
    return list(found.values())


def _repeats(rows: Sequence[Row]) -> Iterator[Finding]:
    """What is wrong with the rows of one text. The first is the original, and the rest its copies."""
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


def _near_copies(splits: Sequence[Split], known_leaks: Container[int]) -> Iterator[Finding]:
    """Yield the rows that `train` would leave out of its score as near-copies of an earlier split's."""
    rows = [Row(split.name, example) for split in splits for example in split.examples] if splits[1:] else []
    first_of: dict[int, Row] = {}
    for row, key in zip(
        rows, row_hashes([row.example for row in rows]).labelled_template.tolist(), strict=True
    ):
        if (first := first_of.setdefault(key, row)).split != row.split and id(row.example) not in known_leaks:
            yield Finding(row, "leak", first)


def _shared_groups(splits: Sequence[Split]) -> Iterator[Finding]:
    """Rows whose group also has rows in an earlier split."""
    first_of: dict[str, Row] = {}
    for split in splits:
        for example in split.examples:
            if example.group is not None:
                row = Row(split.name, example)
                if (first := first_of.setdefault(example.group, row)).split != split.name:
                    yield Finding(row, "group_leak", first)
