"""Open the tasks that `create` was given, and decide which splits are hidden and which are handed out."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gluetune.board.download_files import joined_columns
from gluetune.board.hidden_test import as_benchmark
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.names import fold
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.pipeline.leaks import without_learned_rows
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.benchmark import Suite
from gluetune.tasks.catalog import SUITES
from gluetune.tasks.metrics import check_metric, headline_metrics
from gluetune.tasks.task import Task
from gluetune.tasks.treebank import TREEBANKS

_EARLIER_SPLITS = {"validation": ("train",), "test": ("train", "validation")}


@dataclass
class TaskSource:
    """One task's data for a new board.

    Attributes:
        hidden: The splits to hide, by the names that entrants see: `test`, or MNLI's two test splits.
        released: The labelled splits that entrants download.
    """

    task: Task
    hidden: dict[str, Split]
    released: dict[str, Split]
    diagnostic: bool
    notices: list[Notice]


def open_sources(
    given: Any, split: str | None, metric: str | None, data_dir: Path | None, table: TableOptions
) -> tuple[Suite | None, list[TaskSource]]:
    """Open a task, a list of tasks or a suite. Return the suite, if it is one, and each task's splits."""
    several = isinstance(given, list | tuple) and all(isinstance(each, str | os.PathLike) for each in given)
    tasks = list(given) if several else [given]
    suites = [
        SUITES[task.casefold()] for task in tasks if isinstance(task, str) and task.casefold() in SUITES
    ]
    if not tasks or (suites and (len(tasks) > 1 or metric)):
        raise UsageError("bad_option", "Name one or more tasks, or one suite alone and without --metric.")
    suite = suites[0] if suites else None
    if suite:
        tasks = [benchmark.name for benchmark in (*suite.benchmarks, *suite.diagnostics)]

    sources, left_out = [], []
    for task in tasks:
        dataset = open_dataset(task, data_dir=data_dir, **table)
        if keep := joined_columns(dataset.task):
            dataset = open_dataset(task, data_dir=data_dir, keep=keep, **table)
        diagnostic = suite is not None and any(task == each.name for each in suite.diagnostics)
        if diagnostic and not dataset.split("test").labelled:
            left_out.append(
                Notice("no_diagnostics", f"{task} has no labels here, so the board leaves it out.")
            )
        else:
            sources.append(
                _choose_splits(dataset, None if diagnostic else split, metric, diagnostic=diagnostic)
            )
    sources[0].notices += left_out
    _check_together([source.task for source in sources])
    return suite, sources


def _choose_splits(
    dataset: Dataset, split: str | None, metric: str | None, *, diagnostic: bool
) -> TaskSource:
    """Choose the split to hide, and hand out the labelled splits that come before it."""
    task = dataset.task
    if task.name in TREEBANKS:
        raise UsageError(
            "bad_option",
            f"The trees of {task.name} hold their labels, so a board cannot hide them. Use glue/sst2.",
        )
    if metric is not None:
        task = replace(task, metrics=(check_metric(task, metric).name,))
    if split is None and task.columns and "test" in dataset.readers and dataset.split("test").labelled:
        split = "test"
    if split == "train" and not task.columns:
        raise UsageError("bad_option", f"Entrants train on the train split of {task.name}. Hide another.")
    splits = dataset.labelled_splits(split)
    if split is None and splits[0].name == "train" and len(dataset.readers) > 1:
        raise UsageError(
            "unlabelled_split",
            f"Only the train split of {task.name} has labels. Add the test rows' labels or, to hide the "
            "training rows and hand out none, give --split train.",
        )
    hidden = {"test" if task.columns else each.name.replace("validation", "test"): each for each in splits}
    if len(hidden) < len(splits):
        names = " or ".join(each.name for each in splits)
        raise UsageError("ambiguous_split", f"{task.name} can hide only one split. Give --split {names}.")
    if task.kind == "class" and len(task.classes) < 2:
        raise UsageError("one_class", f"Every row of {task.name} has the same label. Check --label.")

    # Only what comes before the hidden split is handed out, so a test split never is.
    earlier = _EARLIER_SPLITS.get(splits[0].name.split("_")[0], ())
    released = {name: dataset.split(name) for name in dataset.readers if name.split("_")[0] in earlier}
    released = {name: each for name, each in released.items() if each.labelled}
    notices = list(dataset.notices)
    if task.columns:  # A benchmark's split is scored whole.
        hidden["test"], leaked = _without_released_rows(task, hidden["test"], released.values())
        notices += leaked
    return TaskSource(task, hidden, released, diagnostic, notices)


def _without_released_rows(
    task: Task, hidden: Split, released: Iterable[Split]
) -> tuple[Split, list[Notice]]:
    """Leave out the hidden rows whose labels entrants could look up among the rows that they are given."""
    known = SeenRows.of(task, [row for split in released for row in split.examples])
    kept = without_learned_rows(hidden, known)
    if not len(kept):
        raise UsageError(
            "leak",
            f"Every hidden row of {task.name} is also among the labelled rows that entrants get. Give test "
            "rows that are new.",
        )
    message = (
        f"{len(hidden) - len(kept):,} rows of {task.name} are left out of the test, because they or "
        "near-copies of them are among the labelled rows that entrants get."
    )
    return kept, [Notice("leak", message)] if len(kept) < len(hidden) else []


def _check_together(tasks: Sequence[Task]) -> None:
    """Refuse tasks that cannot share a board, because their file names or their metrics clash."""
    titles = Counter(fold(as_benchmark(task).title) for task in tasks)
    if alike := [task.name for task in tasks if titles[fold(as_benchmark(task).title)] > 1]:
        raise UsageError(
            "same_task_name",
            f"{' and '.join(alike)} would share a file in an entrant's zip. Rename one, or leave it out.",
        )
    if len(tasks) > 1 and not all(headline_metrics(task)[0].higher_is_better for task in tasks):
        raise UsageError(
            "unfit_metric", "Errors in different tasks' units cannot be averaged. Choose another --metric."
        )
