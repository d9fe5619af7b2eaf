"""Finds classes whose names are misspelt, or which have too few rows to learn."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gluetune.analysis.audit.findings import Finding, Row
from gluetune.analysis.audit.summary import SplitSummary
from gluetune.analysis.terms import folded, marks_in
from gluetune.data.units import classes_of
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import Task

_RARE_BELOW = 5
# Real classes can be a letter apart (`hire`, `fire`), but a typo is much rarer than the name that was meant.
_TIMES_RARER = 4
# A letter of a short word, or a digit, is usually the point of the name: `type_a`, `level1`.
_SHORTEST_WORD = 4
_LONGEST_NAME = 100


def check_classes(
    task: Task, rows: Sequence[Row], summaries: Mapping[str, SplitSummary]
) -> tuple[list[Finding], list[Notice]]:
    """Find the rows whose class looks misspelt or is too rare to learn, and warn of those classes.

    Rarity is counted in the training split or, if there is none, over all the splits.
    """
    totals = sum((Counter(summary.labels) for summary in summaries.values()), Counter[str]())
    if not totals:
        return [], []
    trained = summaries["train"].labels if "train" in summaries else totals
    rare = {name: count for name in task.classes if (count := trained.get(name, 0)) < _RARE_BELOW}
    typos = likely_typos(totals)
    notices = []
    if task.kind == "class" and len(totals) == 1:
        notices.append(Notice("one_class", "Every row has the same label, so there is nothing to learn."))
    if typos:
        listing = first_few([f"{name!r} ({totals[name]:,}) for {usual!r}" for name, usual in typos.items()])
        notices.append(Notice("similar_labels", f"Some labels look misspelt: {listing}. Correct them."))
    if rare:
        listing = first_few([f"{name!r} ({rare[name]})" for name in sorted(rare, key=rare.__getitem__)])
        message = f"{len(rare):,} class(es) have fewer than {_RARE_BELOW} rows to learn from: {listing}."
        notices.append(Notice("rare_classes", f"{message} Add rows, or merge them into other classes."))
    return list(_class_findings(task, rows, typos, rare)) if typos or rare else [], notices


def _class_findings(
    task: Task, rows: Sequence[Row], typos: Mapping[str, str], rare: Mapping[str, int]
) -> Iterator[Finding]:
    """Yield a finding for each row that has one of the misspelt or rare classes."""
    for row in rows:
        names = classes_of(task, row.example)
        if any(name in typos for name in names):
            meant = tuple(dict.fromkeys(typos.get(name, name) for name in names))
            yield Finding(row, "typo", suggestion=meant if task.kind == "multilabel" else meant[0])
        elif any(name in rare for name in names):
            yield Finding(row, "rare_class")


def likely_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each class name that looks misspelt to the commoner name that was probably meant."""
    # Names one edit apart have a common spelling once a letter is dropped, which avoids comparing all pairs.
    by_spelling = defaultdict(list)
    for name, count in counts.items():
        if count and len(name) <= _LONGEST_NAME:
            for spelling in _spellings(name):
                by_spelling[spelling].append(name)
    meant: dict[str, str] = {}
    for names in by_spelling.values():
        usual = max(names, key=counts.__getitem__)
        for name in names:
            if counts[usual] >= max(_TIMES_RARER * counts[name], counts[meant.get(name, name)]):
                meant[name] = usual
    return meant


def _spellings(name: str) -> Iterator[str]:
    """Yield the name without case or word separators, and then with each letter dropped in turn."""
    name = folded(name)
    letter = "|".join([r"[^\W\d_]", *marks_in(name)])
    separator = re.compile(rf"(?<={letter})[\s_-]+(?={letter})")
    yield separator.sub("", name)
    for word in re.finditer(rf"(?:{letter}){{{_SHORTEST_WORD},}}", name):
        for position in range(*word.span()):
            yield separator.sub("", name[:position] + name[position + 1 :])
