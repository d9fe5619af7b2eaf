"""The `score` function, which scores predictions that any tool made."""

import os
from pathlib import Path
from typing import Any, Unpack

from gluetune.analysis.submitted import read_submitted_splits
from gluetune.analysis.submitted.suite_scoring import score_submission
from gluetune.api.results import Evaluation
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.results import describe_rows, record_scores, store
from gluetune.recipes.arguments import Keywords, PathLike, parse
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record, versions
from gluetune.tasks.catalog import SUITES


def score(
    task: Any,
    predictions: Any,
    *,
    split: str | None = None,
    metric: str | None = None,
    by: str | None = None,
    arm: str | None = None,
    data_dir: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Evaluation:
    """Score predictions against the gold labels of a task or a suite, matching the rows by id.

    Args:
        task: A benchmark's name, a file, folder or in-memory table of labelled rows, or the suite `glue` or
            `superglue`. A suite takes only `split` and `data_dir`.
        predictions: A table of ids and predictions, as a path or in memory. For a suite, it is a folder or a
            zip with one file per task.
        split: The split that was predicted. By default, it is the one that the task is scored on.
        metric: The metric to use as the headline score, in place of the task's.
        by: A column whose values each get a separate score.
        arm: The name of the system that made the predictions, which `compare` will show.
        data_dir: The folder of the official benchmark data, in place of `GLUETUNE_DATA`.
        out: A folder in which to keep the result as a run.
        overwrite: Replace the run in `out` if there is one.
        **table: How to read a table of labels, such as `text=` and `label=` for its columns.

    Returns:
        The score with its 95% interval and the other metrics. For a suite, `splits` holds each task's score.
    """
    _, table = parse(Keywords, table)
    data_folder = None if data_dir is None else Path(data_dir)
    if isinstance(task, str) and task.casefold() in SUITES:
        if table or metric or by or arm or out:
            raise UsageError(
                "bad_option",
                "A suite takes only --split and --data-dir. For the rest, score its tasks one by one.",
            )
        suite = SUITES[task.casefold()]
        result, warnings = score_submission(suite, Path(predictions), split, data_folder)
        return Evaluation(**dict(result), task=suite.name, run=None, warnings=warnings)

    folder = None if out is None else RunFolder(Path(out))
    if folder:
        folder.check_free(overwrite=overwrite)
        if isinstance(predictions, str | os.PathLike):
            folder.check_is_not(predictions)
    dataset = open_dataset(task, data_dir=data_folder, keep=[by] if by else [], **table)
    splits = dataset.labelled_splits(split)
    answered = list(zip(splits, read_submitted_splits(predictions, dataset.task, splits), strict=True))
    record = Record(
        command="score",
        status="running",
        task=dataset.task,
        arm=arm,
        data=describe_rows(splits),
        warnings=dataset.notices,
        versions=versions(),
    )
    record_scores(record, answered, metric=metric, by=by)
    if folder:
        store(folder, record, answered, overwrite=overwrite)
    return Evaluation.of(record, folder)
