"""A task's classes: parsing `--classes` and `--positive`, and choosing a default order."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from gluetune.data.tables.cells import as_number
from gluetune.data.tables.options import Classes, TableOptions
from gluetune.data.tables.text_file import TextFile
from gluetune.data.tables.values import label_key
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice, first_few, log
from gluetune.tasks.task import Task

#: A class with its number, as in `1=billing` or, with a tab, in TweetEval's `mapping.txt`.
NUMBERED = re.compile(r"(-?\d{1,18}) *[=\t]\s*(.+)", re.DOTALL)
_NEGATIVE = re.compile(r"(no|not|non)([\W_].*)?|n|f|false|neg|negative|ham|bad|normal|none|other|nein")
_POSITIVE = re.compile(r"yes|y|true|pos|positive|spam|good|ja")


def parse_classes(option: Classes) -> tuple[str, ...]:
    """Return the names in `--classes`: `A,B,C`, `1=A,2=B`, or a file with one on each line."""
    classes = tuple(name for _, name in _numbered_names(option))
    if len(classes) < 2:
        raise UsageError(
            "bad_classes",
            f"--classes needs two or more names (A,B,C) or a file that exists and lists them, "
            f"but got {','.join(classes)!r}.",
        )
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UsageError("bad_classes", f"--classes has {repeated[0]!r} twice. Name each class once.")
    return classes


def chosen_classes(options: TableOptions) -> tuple[str, ...]:
    """Return the class names that the user gave with `--classes`, or none."""
    return parse_classes(option) if (option := options.get("classes")) else ()


def chosen_numbering(options: TableOptions) -> dict[str, str]:
    """Return the class that each number stands for, if `--classes` spells that out."""
    entries = _numbered_names(options.get("classes") or ())
    return {str(number): name for number, name in entries if number is not None}


def fixed_by_options(options: TableOptions) -> TableOptions:
    """Fix the task's kind and the classes' numbers from `--classes` alone, so that neither is inferred.

    Otherwise one private row could renumber all the others, and two sites could number the classes apart.
    """
    if not (classes := chosen_classes(options)):
        return options
    fixed: TableOptions = {**options, "kind": options.get("kind") or "class"}
    if not chosen_numbering(options) and all(as_number(name) is None for name in classes):
        fixed["classes"] = dict(enumerate(classes))
        log.info(f"Any labels that are numbers count from 0, which is {classes[0]!r} (--classes).")
    return fixed


def _numbered_names(option: Classes) -> Sequence[tuple[int | None, str]]:
    """Parse `--classes` into `(number, name)` pairs. The numbers are None unless every class has one."""
    if isinstance(option, Mapping):
        items = [f"{number}={name}" for number, name in option.items()]
    elif isinstance(option, str | os.PathLike):
        typed = os.fspath(option)
        if os.path.isfile(typed):  # noqa: PTH113 - pathlib raises if a list is too long for a file name.
            with Path(typed).open("rb") as stream:
                typed = TextFile(typed, stream, None).read().strip()
        items = typed.splitlines() if re.search(r"[\r\n]", typed) else typed.split(",")
    else:
        return [(None, name) for item in option if (name := str(item).strip())]
    names = [name for item in items if (name := item.strip())]
    numbered = sorted((int(found[1]), found[2]) for name in names if (found := NUMBERED.fullmatch(name)))
    if len(numbered) < len(names) and not isinstance(option, Mapping):
        return [(None, name) for name in names]
    if len(dict(numbered)) < len(names):
        raise UsageError(
            "bad_classes", "--classes must give each class a different whole number, as in 1=A,2=B."
        )
    return numbered


def ordered(found: Iterable[str]) -> tuple[str, ...]:
    """Sort class names naturally, with `L2` before `L10`. Of two, a positive one such as `yes` is second."""
    classes = sorted(set(found), key=_natural)
    if len(classes) == 2:
        classes.sort(key=_polarity)
    return tuple(classes)


def usual_positive(classes: Sequence[str], counts: Counter[str], *, numbered: bool) -> str:
    """Return the one of two classes that is positive by convention, or else the rarer, or else the second.

    `numbered` says that the file stores the classes as 0 and 1.
    """
    first, second = classes
    if _polarity(first) != _polarity(second):
        return max(classes, key=_polarity)
    if {first, second} == {"accept", "reject"}:  # They are Prodigy's yes and no.
        return "accept"
    if numbered or (as_number(first) in (0, -1) and as_number(second) == 1):
        return second
    return first if counts[first] < counts[second] else second


def with_positive(task: Task, option: str | int | None) -> Task:
    """Return `task` with the positive class that `--positive` names, in any letter case or by number."""
    if option is None:
        return task
    if task.positive_class is None:
        found = "predicts a number" if task.kind == "number" else f"has {len(task.classes):,} classes"
        raise UsageError(
            "bad_positive",
            f"--positive picks one of two classes that exclude each other, but {task.name} {found} "
            f"(--kind {task.kind}). Leave it out.",
        )
    wanted = str(option).strip()
    numbering = task.reading.numbering if task.reading else {}
    spellings = {**numbering, **{label_key(name): name for name in task.classes}}
    positive = wanted if wanted in task.classes else spellings.get(label_key(wanted))
    if positive not in task.classes:
        raise UsageError("bad_positive", f"--positive: {unknown('class', wanted, task.classes)}")
    return replace(task, positive=positive)


def lookalikes(classes: Iterable[str]) -> list[list[str]]:
    """Return the groups of names that differ only in letter case, width, spacing or a final stop."""
    groups = defaultdict(list)
    for name in classes:
        groups["".join(normalize("NFKC", name).casefold().split()).rstrip(".")].append(name)
    return [group for group in groups.values() if len(group) > 1]


def lookalike_notices(task: Task) -> list[Notice]:
    """Warn of classes whose names are so alike that they are probably one class mistyped."""
    if not (groups := lookalikes(task.classes)):
        return []
    listing = first_few((" and ".join(map(repr, group)) for group in groups), between="; ")
    message = (
        f"{task.name} has classes with nearly the same name: {listing}. "
        "If they are one class, correct the labels; --classes merges those that differ only in letter case."
    )
    return [Notice("similar_labels", message)]


def _natural(name: str) -> tuple[bool, float, list[str], str]:
    """Return a sort key that orders numbers by value, also inside names."""
    number = as_number(name)
    parts = [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())]
    return number is None, number or 0, parts, name


def _polarity(name: str) -> int:
    """Return 1 for a name that is usually the positive class, -1 for a negative one, and otherwise 0."""
    folded = name.casefold()
    return bool(_POSITIVE.fullmatch(folded)) - bool(_NEGATIVE.fullmatch(folded))
