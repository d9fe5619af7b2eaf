"""Classes that are misspelt, or too small to learn."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gluetune.analysis.audit.findings import Finding, Row
from gluetune.analysis.audit.names import likely_typos
from gluetune.analysis.audit.summary import Summary
from gluetune.data.dataset import Split
from gluetune.data.units import classes_of
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import Task

_RARE_BELOW = 5


def check_classes(
    task: Task, splits: Sequence[Split], summaries: Mapping[str, Summary]
) -> tuple[list[Finding], list[Notice]]:
    """Rarity is judged in the training split or, if there is none, over all of them."""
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
    return list(_rows_with(task, splits, typos, rare)) if typos or rare else [], notices


def _rows_with(
    task: Task, splits: Sequence[Split], typos: Mapping[str, str], rare: Mapping[str, int]
) -> Iterator[Finding]:
    for split in splits:
        for example in split.examples:
            names = classes_of(task, example)
            if any(name in typos for name in names):
                meant = tuple(dict.fromkeys(typos.get(name, name) for name in names))
                suggestion = meant if task.kind == "multilabel" else meant[0]
                yield Finding(Row(split.name, example), "typo", suggestion=suggestion)
            elif any(name in rare for name in names):
                yield Finding(Row(split.name, example), "rare_class")
