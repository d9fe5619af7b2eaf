"""Seeded subsampling, hold-out splits and cross-validation folds. Every result keeps the rows' order."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from gluetune.data import units
from gluetune.data.dataset import Split
from gluetune.data.duplicates import Hashes, independent_hashes, row_hashes
from gluetune.data.units import Unit, sentences_and_phrases
from gluetune.errors import UsageError
from gluetune.messages import first_few, log
from gluetune.tasks.task import Task

_SHORTFALLS_SHOWN = 5


def limit(split: Split, n: int, seed: int, *, whole_groups: bool = False) -> Split:
    """Sample `n` rows uniformly, for `--limit`. With the same seed, a smaller sample is part of a larger one.

    With `whole_groups`, which a grouped metric needs, take as many groups as fit in `n` rows, and at least
    one.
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
    """Divide a split at random into half of its rows, rounded down, and the rest. Groups stay whole."""
    first = limit(split, max(1, len(split) // 2), seed, whole_groups=True)
    taken = set(map(id, first.examples))
    rest = _subset(split, (row for row, example in enumerate(split.examples) if id(example) not in taken))
    if not len(rest):
        raise UsageError(
            "too_few_rows", f"The {split.name} split is too small to halve. Drop --select-on half."
        )
    return first, rest


def shots(task: Task, split: Split, k: int, seed: int) -> Split:
    """Sample `k` rows of each class, for few-shot training. A row with several labels counts towards each."""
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
    for row in np.random.default_rng(seed).permutation(list(eligible_rows(task, split))).tolist():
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
    """Hold out a stratified sample of a split, such as for validation.

    Groups, copies and near-copies stay on one side, and every class keeps a row for training. Where rows are
    phrases of sentences, sentences are held out, and their phrases are on neither side.

    Args:
        fraction: The part of the rows to hold out, between 0 and 1.
        name: The name of the held-out split.
        at_most: Caps the held-out rows, unless the smallest group exceeds it.
        join_near_copies: Whether rows that differ only in their numbers stay together.

    Returns:
        The rows that are kept for training, and those that are held out.
    """
    if not 0 < fraction < 1:
        raise UsageError(
            "bad_fraction", f"Cannot hold out {fraction} of the rows. Give a fraction between 0 and 1."
        )
    eligible = eligible_rows(task, split)
    target = fraction * len(eligible) if at_most is None else min(fraction * len(eligible), at_most)
    near_copies = _near_copies(task, split) if join_near_copies else None
    candidates = units.inseparable(task, split.examples, eligible, near_copies)
    strata = units.shuffled_strata(task, split.examples, candidates, np.random.default_rng(seed))
    held = _take_evenly([unit for stratum in strata for unit in stratum], target, at_most or len(split))
    return _divided(task, split, held, name, {phrase for row in held for phrase in eligible[row]})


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
    """Split a table into training and validation rows, deciding each row's side from that row alone.

    Differential privacy needs that: adding one row to the table must change at most one training row. Rows
    that differ only by their numbers go to one side, whatever their labels.
    """
    templates = independent_hashes(split.examples).template.tolist()
    keys = [example.group or template for example, template in zip(split.examples, templates, strict=True)]
    held = [row for row, key in enumerate(keys) if _uniform(seed, key) < fraction]
    return _divided(task, split, held)


def _uniform(seed: int, key: str | int) -> float:
    """Hash `seed` and `key` to a number that is uniform between 0 and 1."""
    return int.from_bytes(blake2b(ascii((seed, key)).encode(), digest_size=8).digest()) / 2**64


def _divided(
    task: Task, split: Split, held: Sequence[int], name: str = "validation", dropped: Iterable[int] = ()
) -> tuple[Split, Split]:
    """Return the training rows, and the `held` rows as the split `name`. Training also loses `dropped`."""
    if not 0 < len(held) < len(split):
        raise _too_few(task, split, "hold any out", "Add rows, or give a validation file with --validation.")
    kept = _subset(split, set(range(len(split))).difference(held, dropped))
    return kept, Split(name, _subset(split, held).examples, full_size=len(held))


def _near_copies(task: Task, split: Split) -> Hashes | None:
    """Return hashes that are equal for a table's near-copies, or None for a benchmark.

    A benchmark's near-copies are not kept together, so that its scores stay comparable between releases.
    """
    return row_hashes(split.examples).labelled_template if task.columns else None


def folds(task: Task, split: Split, k: int, seed: int) -> list[NDArray[np.intp]]:
    """Assign the rows to `k` stratified folds, and return the row numbers that each fold holds out.

    Groups, copies and near-copies share a fold, and a phrase is in the fold of a sentence that contains it.
    Rows whose class would vanish from training with them are in no fold.
    """
    if k < 2:
        raise UsageError("bad_folds", f"Cannot cross-validate with {k} fold(s). Give 2 or more.")
    eligible = eligible_rows(task, split)
    candidates = units.inseparable(task, split.examples, eligible, _near_copies(task, split))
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
                fold_of[eligible[row]] = emptiest
    return [np.flatnonzero(fold_of == fold) for fold in range(k)]


def eligible_rows(task: Task, split: Split) -> dict[int, list[int]]:
    """Map each row that may be sampled to the rows that must leave training if it is held out.

    That is only the row itself, except in SST, where sentences are sampled and take their phrases along.
    """
    if task.has_phrases:
        return sentences_and_phrases([example.fields[task.fields[0]] for example in split.examples])
    return {row: [row] for row in range(len(split))}


def _take_evenly(ordered: list[Unit], target: float, ceiling: int) -> list[int]:
    """Pick units at even intervals along `ordered` until about `target` rows are taken, and return those.

    As `ordered` is sorted by stratum, each stratum contributes in proportion to its size. No class loses its
    last unit, and `ceiling` is exceeded only if no unit fits under it.
    """
    units_left = units.count_by_class(ordered)
    total = sum(len(unit.rows) for unit in ordered)
    taken: list[int] = []

    def can_spare(unit: Unit) -> bool:
        return len(taken) + len(unit.rows) < total and all(units_left[name] > 1 for name in unit.classes)

    def take(unit: Unit, quota: float) -> bool:
        """Take a unit if it fits the `quota` so far and can be spared, and return whether it did."""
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
    # A large unit late in the order leaves the target unmet, so smaller ones make up for it.
    for unit in reversed(passed_over):
        take(unit, target)
    return taken or min((unit.rows for unit in reversed(ordered) if can_spare(unit)), key=len, default=[])


def _subset(split: Split, rows: Iterable[int]) -> Split:
    return Split(split.name, [split.examples[row] for row in sorted(rows)], split.full_size)


def _too_few(task: Task, split: Split, purpose: str, remedy: str) -> UsageError:
    """Build the error for a split that has too few separable rows to do `purpose`."""
    return UsageError(
        "too_few_rows",
        f"The {len(split):,} row(s) of {task.name} are too few to {purpose}: groups, repeated texts and "
        "texts that differ only by a number stay together, and every class keeps a row for training. "
        f"{remedy}",
    )
