"""Shuffle and renumber the hidden rows, and choose the public ones. No random choice looks at a label."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from gluetune.analysis.grouping import grouped
from gluetune.board.download_files import shown_texts
from gluetune.board.hidden_test import HiddenRow, text_digest
from gluetune.data.dataset import Split
from gluetune.data.duplicates import row_hashes
from gluetune.data.units import inseparable
from gluetune.errors import UsageError
from gluetune.tasks.task import Example, Task


def hide_split(
    task: Task, split: Split, private: float, random: Random, id_prefix: str = ""
) -> tuple[list[Example], list[HiddenRow]]:
    """Return a split's rows as entrants get them and as the board keeps them, in the same shuffled order."""
    public = _public_ids(task, split, private, random)
    shuffled = _shuffled(task, split.examples, random)
    shown = _renumbered(task, shuffled, id_prefix)
    kept = [
        HiddenRow(
            new.id,
            old.id,
            old.label,
            old.id in public,
            new.group,
            _question(task, new),
            _longest_text_digest(task, new),
        )
        for old, new in zip(shuffled, shown, strict=True)
        if old.label is not None
    ]
    return shown, kept


def _public_ids(task: Task, split: Split, private: float, random: Random) -> set[str]:
    """Choose the public rows at random, leaving the fraction `private`, and return their source ids."""
    # Rows with one text stay on one side, or a public score would tell a private label.
    near_copies = row_hashes(split.examples).labelled_template if task.columns else None
    units = inseparable(task, split.examples, range(len(split)), near_copies)
    if len(units) < 2:
        raise UsageError(
            "too_few_rows",
            f"The {split.name} split of {task.name} has only one row or group. A board needs more.",
        )
    count = max(1, min(round((1 - private) * len(units)), len(units) - 1)) if private else len(units)
    return {split.examples[row].id for unit in random.sample(units, count) for row in unit.rows}


def _shuffled(task: Task, examples: Sequence[Example], random: Random) -> list[Example]:
    """Return the examples in random order. A benchmark's passages and questions stay together."""
    rows = random.sample(examples, len(examples))
    if task.columns:
        return rows
    # The official files keep a passage's rows together, and a question's.
    groups = list(grouped(rows, lambda row: row.id if row.group is None else row.group).values())
    random.shuffle(groups)
    question_of = partial(_question, task)
    return [row for group in groups for question in grouped(group, question_of).values() for row in question]


def _renumbered(task: Task, rows: Sequence[Example], id_prefix: str) -> list[Example]:
    """Give rows, groups and questions new ids, and drop their labels and diagnostic categories."""
    groups: dict[str, int] = {}
    questions: dict[Hashable, int] = {}
    renumbered = []
    for number, row in enumerate(rows):
        group, tags = None, row.tags if task.columns else None
        if row.group is not None:
            follows = row.group in groups
            group = str(groups.setdefault(row.group, len(groups)))
            if task.name == "superglue/axg":  # Its pairs are known only by their ids, 2k and 2k + 1.
                number = 2 * groups[row.group] + follows
        if (question := _question(task, row)) is not None:
            tags = {"question": str(questions.setdefault((row.group, question), len(questions)))}
        renumbered.append(replace(row, id=f"{id_prefix}{number}", label=None, group=group, tags=tags))
    return renumbered


def _longest_text_digest(task: Task, row: Example) -> int:
    return text_digest(max(shown_texts(task, row).values(), key=len))


def _question(task: Task, row: Example) -> str | None:
    return row.tags["question"] if row.tags and task.name == "superglue/multirc" else None
