"""`score`: score predictions that any tool made."""

import os
from pathlib import Path
from typing import Any, Unpack

from gluetune.analysis.scoring import score_result, suite_score
from gluetune.analysis.submitted import Submission, read_submitted_splits
from gluetune.api.results import Evaluation, describe_rows, record_scores, store
from gluetune.data.benchmarks import open_benchmark
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.recipes.arguments import Keywords, PathLike, parse
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record, Score
from gluetune.runs.versions import versions
from gluetune.tasks.benchmark import Suite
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
    """Score a table of `predictions` against the labels of `task`, matching rows by id.

    For the suite `glue` or `superglue`, `predictions` is a folder or a zip with one file per task,
    and `splits` in the result holds each task's score. With `out`, a task's result is kept as a run.
    """
    _, table = parse(Keywords, table)
    data_folder = None if data_dir is None else Path(data_dir)
    if isinstance(task, str) and task.casefold() in SUITES:
        if table or metric or by or arm or out:
            raise UsageError(
                "bad_option",
                "A suite takes only --split and --data-dir. For the rest, score its tasks one by one.",
            )
        return _score_suite(SUITES[task.casefold()], Submission(Path(predictions)), split, data_folder)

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


def _score_suite(
    suite: Suite, submission: Submission, split: str | None, data_dir: Path | None
) -> Evaluation:
    submission.require(suite.benchmarks)
    scored = {}
    by_task: dict[str, Score] = {}
    warnings = []
    for benchmark in (*suite.benchmarks, *filter(submission.has, suite.diagnostics)):
        dataset = open_benchmark(benchmark, data_dir)
        if benchmark in suite.diagnostics and not all(each.labelled for each in dataset.splits()):
            warnings.append(Notice("unlabelled_split", f"{benchmark.name} has no labels here to score."))
            continue
        splits = dataset.labelled_splits(split if benchmark in suite.benchmarks else None)
        labels = [[each.prediction for each in own] for own in submission.read(benchmark, splits)]
        scored[benchmark.name] = list(zip(splits, labels, strict=True))
        by_task[benchmark.name], notices = score_result(benchmark.task, scored[benchmark.name])
        warnings += [
            Notice(each.code, f"{benchmark.name}: {each.message}") for each in dataset.notices + notices
        ]
    overall = dict(suite_score(suite, scored))
    return Evaluation(
        **overall, task=suite.name, run=None, split=split or "validation", splits=by_task, warnings=warnings
    )
