"""Seeded draws from a split. Each depends on its arguments alone, and keeps the rows in their order."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from gluetune.data import units
from gluetune.data.dataset import Split
from gluetune.data.duplicates import Hashes, independent_hashes, row_hashes
from gluetune.data.phrases import sentences_and_phrases
from gluetune.data.units import Unit
from gluetune.errors import UsageError
from gluetune.messages import first_few, log
from gluetune.tasks.task import Task

_SHORTFALLS_SHOWN = 5


def limit(split: Split, n: int, seed: int, *, whole_groups: bool = False) -> Split:
    """Draw `n` rows uniformly. With the same seed, a smaller draw is part of a larger one.

    A grouped metric needs `whole_groups`: as many groups as fit in `n` rows, and at least one.
    """
    if n < 1:
        raise UsageError("bad_limit", f"--limit is {n}, which leaves no rows. Give 1 or more.")
    if n >= len(split):
        return split
    by_group: dict[Hashable, list[int]] = {}
    for row, example in enumerate(split.examples):
        key = example.group if whole_groups and example.group is not None else row
        by_group.setdefault(key, []).append(row)
    groups = list(by_group.values())
    drawn: list[int] = []
    for position in np.random.default_rng(seed).permutation(len(groups)):
        if drawn and len(drawn) + len(groups[position]) > n:
            break
        drawn += groups[position]
    return _subset(split, drawn)


def halves(split: Split, seed: int) -> tuple[Split, Split]:
    """Half of the rows, rounded down, and the rest. Groups stay whole."""
    first = limit(split, max(1, len(split) // 2), seed, whole_groups=True)
    taken = set(map(id, first.examples))
    rest = _subset(split, (row for row, example in enumerate(split.examples) if id(example) not in taken))
    if not len(rest):
        raise UsageError(
            "too_few_rows", f"The {split.name} split is too small to halve. Drop --select-on half."
        )
    return first, rest


def shots(task: Task, split: Split, k: int, seed: int) -> Split:
    """Draw `k` rows of each class. A row with several labels counts towards each of them."""
    if not task.classes:
        raise UsageError(
            "no_classes",
            f"--shots draws rows per class, and {task.name} has no classes: its answer is "
            f"{'a number' if task.kind == 'number' else 'an entity'}. Use --limit instead.",
        )
    if k < 1:
        raise UsageError("bad_shots", f"--shots is {k}, which leaves no rows. Give 1 or more.")
    wanted = Counter(dict.fromkeys(task.classes, k))
    drawn = []
    for row in np.random.default_rng(seed).permutation(list(_drawable(task, split))).tolist():
        classes = units.classes_of(task, split.examples[row])
        if any(wanted[name] > 0 for name in classes):
            drawn.append(row)
            wanted.subtract(classes)
    if short := [f"{name} has {k - wanted[name]}" for name in task.classes if wanted[name] > 0]:
        shown = first_few(short, _SHORTFALLS_SHOWN)
        log.warning(f"{len(short)} class(es) have fewer than the {k} rows that --shots asks for: {shown}.")
    return _subset(split, drawn)


def hold_out(
    task: Task,
    split: Split,
    fraction: float,
    seed: int,
    *,
    name: str,
    at_most: int | None = None,
    join_near_copies: bool = True,
) -> tuple[Split, Split]:
    """Return the rows kept for training, and a stratified `fraction` held out as the split `name`.

    Groups, copies and near-copies stay on one side, and every class keeps a row for training. `at_most` caps
    the held rows, unless the smallest group exceeds it. Where rows are phrases of sentences, that fraction
    of the sentences is held out, and their phrases are on neither side.
    """
    if not 0 < fraction < 1:
        raise UsageError(
            "bad_fraction", f"Cannot hold out {fraction} of the rows. Give a fraction between 0 and 1."
        )
    drawable = _drawable(task, split)
    target = fraction * len(drawable) if at_most is None else min(fraction * len(drawable), at_most)
    near_copies = _near_copies(task, split) if join_near_copies else None
    candidates = units.inseparable(task, split.examples, drawable, near_copies)
    strata = units.shuffled_strata(task, split.examples, candidates, np.random.default_rng(seed))
    held = _take_evenly([unit for stratum in strata for unit in stratum], target, at_most or len(split))
    if not held:
        raise _too_few(task, split, "hold any out", "Add rows, or give a validation file with --validation.")
    removed = {phrase for row in held for phrase in drawable[row]}
    kept = _subset(split, (row for row in range(len(split)) if row not in removed))
    return kept, Split(name, _subset(split, held).examples, full_size=len(held))


def hold_out_by_hash(
    task: Task, split: Split, fraction: float, seed: int, *, at_most: int | None = None
) -> tuple[Split, Split]:
    """Return a table's training rows, and about `fraction` of its rows as the split `validation`.

    A hash of each row's text or group decides its side, so it stays there when the table grows or is
    sorted. Groups, copies and near-copies stay on one side, and every class keeps a row for training.
    `at_most` caps the held rows, of which those with the lowest hashes are taken.
    """
    hashes = row_hashes(split.examples)
    candidates = units.inseparable(task, split.examples, range(len(split)), hashes.labelled_template)
    units_left = units.count_by_class(candidates)
    # A unit's first row stands for it, since appending rows to a table does not change which is first.
    firsts = [unit.rows[0] for unit in candidates]
    draws = [_uniform(seed, split.examples[row].group or int(hashes.template[row])) for row in firsts]

    def can_spare(unit: Unit) -> bool:
        return len(held) + len(unit.rows) < len(split) and all(units_left[name] > 1 for name in unit.classes)

    held: list[int] = []
    ordered = [(draws[index], candidates[index]) for index in np.argsort(draws, kind="stable").tolist()]
    for draw, unit in ordered:
        if draw >= fraction:
            break
        fits = len(held) + len(unit.rows) <= (at_most or len(split)) and 2 * len(unit.rows) <= len(split)
        if fits and can_spare(unit):
            held += unit.rows
            units_left.subtract(unit.classes)
    held = held or min((unit.rows for _, unit in ordered if can_spare(unit)), key=len, default=[])
    return _divided(task, split, held)


def hold_out_privately(task: Task, split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Return training and validation rows, where no row has a say in another row's side.

    Differential privacy needs that: adding one row to the table must change at most one training row.
    Rows that differ only by their numbers go to one side, whatever their labels.
    """
    keys = zip(split.examples, independent_hashes(split.examples).template.tolist(), strict=True)
    held = [
        row for row, (example, text) in enumerate(keys) if _uniform(seed, example.group or text) < fraction
    ]
    return _divided(task, split, held)


def _uniform(seed: int, key: str | int) -> float:
    """Return a number from 0 to 1 that depends on the arguments alone."""
    return int.from_bytes(blake2b(ascii((seed, key)).encode(), digest_size=8).digest()) / 2**64


def _divided(task: Task, split: Split, held: Sequence[int]) -> tuple[Split, Split]:
    if not 0 < len(held) < len(split):
        raise _too_few(task, split, "hold any out", "Add rows, or give a validation file with --validation.")
    kept = _subset(split, set(range(len(split))).difference(held))
    return kept, Split("validation", _subset(split, held).examples, full_size=len(held))


def _near_copies(task: Task, split: Split) -> Hashes | None:
    """A benchmark's rows are divided as they always were, so that its figures stay comparable."""
    return row_hashes(split.examples).labelled_template if task.columns else None


def folds(task: Task, split: Split, k: int, seed: int) -> list[NDArray[np.intp]]:
    """The row numbers that each of `k` stratified folds holds out; it trains on all the others.

    Groups, copies and near-copies share a fold, and a phrase is in the fold of a sentence that contains it.
    Rows whose class would vanish from training with them are in no fold.
    """
    if k < 2:
        raise UsageError("bad_folds", f"Cannot cross-validate with {k} fold(s). Give 2 or more.")
    drawable = _drawable(task, split)
    candidates = units.inseparable(task, split.examples, drawable, _near_copies(task, split))
    counts = units.count_by_class(candidates)
    candidates = [unit for unit in candidates if all(counts[name] > 1 for name in unit.classes)]
    if len(candidates) < k:
        raise _too_few(task, split, f"make {k} folds", "Add rows, or use fewer folds.")

    fold_of = np.full(len(split), -1)
    sizes = [0] * k
    for stratum in units.shuffled_strata(task, split.examples, candidates, np.random.default_rng(seed)):
        from_stratum = [0] * k
        for unit in stratum:
            _, _, emptiest = min(zip(from_stratum, sizes, range(k), strict=True))
            from_stratum[emptiest] += len(unit.rows)
            sizes[emptiest] += len(unit.rows)
            for row in unit.rows:
                fold_of[drawable[row]] = emptiest
    return [np.flatnonzero(fold_of == fold) for fold in range(k)]


def _drawable(task: Task, split: Split) -> dict[int, list[int]]:
    """The rows that are like those a model is scored on, each with the rows whose text it gives away."""
    if task.has_phrases:
        return sentences_and_phrases([example.fields[task.fields[0]] for example in split.examples])
    return {row: [row] for row in range(len(split))}


def _take_evenly(ordered: list[Unit], target: float, ceiling: int) -> list[int]:
    """Take about `target` rows at even intervals along `ordered`, so that each stratum gives its share."""
    units_left = units.count_by_class(ordered)
    total = sum(len(unit.rows) for unit in ordered)
    taken: list[int] = []

    def can_spare(unit: Unit) -> bool:
        return len(taken) + len(unit.rows) < total and all(units_left[name] > 1 for name in unit.classes)

    def take(unit: Unit, quota: float) -> bool:
        size = len(unit.rows)
        if len(taken) + size / 2 > quota or len(taken) + size > ceiling or not can_spare(unit):
            return False
        taken.extend(unit.rows)
        units_left.subtract(unit.classes)
        return True

    passed_over, seen = [], 0
    for unit in ordered:
        seen += len(unit.rows)
        if not take(unit, target * seen / total):
            passed_over.append(unit)
    # A large unit late in the order leaves its share unfilled.
    for unit in reversed(passed_over):
        take(unit, target)
    return taken or min((unit.rows for unit in reversed(ordered) if can_spare(unit)), key=len, default=[])


def _subset(split: Split, rows: Iterable[int]) -> Split:
    return Split(split.name, [split.examples[row] for row in sorted(rows)], split.full_size)


def _too_few(task: Task, split: Split, purpose: str, remedy: str) -> UsageError:
    return UsageError(
        "too_few_rows",
        f"The {len(split):,} row(s) of {task.name} are too few to {purpose}: groups, repeated texts and "
        "texts that differ only by a number stay together, and every class keeps a row for training. "
        f"{remedy}",
    )
