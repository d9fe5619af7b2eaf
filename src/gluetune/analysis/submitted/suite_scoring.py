"""Scores the predictions for a whole suite, GLUE or SuperGLUE, against its gold labels."""

from collections.abc import Mapping
from pathlib import Path

from gluetune.analysis.intervals import suite_interval
from gluetune.analysis.scoring import Scored, mean_if_defined, mean_score, pair_with_gold, score_result
from gluetune.analysis.submitted.archive import Submission
from gluetune.data.benchmarks import open_benchmark
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.runs.record import Result, Score
from gluetune.tasks.benchmark import Suite
from gluetune.tasks.metrics import headline_metrics


def score_submission(
    suite: Suite, path: Path, split: str | None, data_dir: Path | None
) -> tuple[Result, list[Notice]]:
    """Score a folder or zip that has a file of predictions for each task of a suite.

    Args:
        suite: GLUE or SuperGLUE.
        path: The folder or zip. Its files for the diagnostic sets are optional.
        split: The split that was predicted, or None for each task's validation split.
        data_dir: The folder of the official data, if it is not the default one.

    Returns:
        The suite's result, whose `splits` holds each task's score, and the warnings of all the tasks.
    """
    submission = Submission(path)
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
        labels = [[each.prediction for each in file] for file in submission.read(benchmark, splits)]
        scored[benchmark.name] = list(zip(splits, labels, strict=True))
        by_task[benchmark.name], notices = score_result(benchmark.task, scored[benchmark.name])
        for notice in dataset.notices + notices:
            warnings.append(Notice(notice.code, f"{benchmark.name}: {notice.message}"))
    return Result(**dict(suite_score(suite, scored)), split=split or "validation", splits=by_task), warnings


def suite_score(suite: Suite, scored: Mapping[str, Scored]) -> Score:
    """Return the GLUE or SuperGLUE score, given the predictions by task name.

    Its `metrics` holds each task's headline score.
    """
    tasks = [benchmark.task for benchmark in suite.benchmarks]
    if missing := [task.name for task in tasks if task.name not in scored]:
        raise UsageError(
            "missing_task",
            f"The {suite.name} score needs every task, and lacks predictions for {', '.join(missing)}. "
            "Add them, or score the other tasks one by one.",
        )
    parts = {task.name: (headline_metrics(task), pair_with_gold(task, scored[task.name])) for task in tasks}
    headlines = {name: mean_score(*part) for name, part in parts.items()}
    score = mean_if_defined(headlines.values())
    splits = [split for task in tasks for split, _ in scored[task.name]]
    return Score(
        n=sum(map(len, splits)),
        metric=suite.name,
        score=score,
        interval=None if score is None else suite_interval(score, list(parts.values())),
        metrics=headlines,
        partial=any(split.partial for split in splits),
    )
