"""Selects the run that predicts each task of a suite's submission."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gluetune.analysis.comparison.runs import TaskRun
from gluetune.errors import UsageError, unknown
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.benchmark import Benchmark, Suite
from gluetune.tasks.catalog import BENCHMARKS

_TRAINING_TASKS = {"glue/ax": "glue/mnli", "superglue/axb": "superglue/rte", "superglue/axg": "superglue/rte"}
_SAME_ROWS = {"glue/rte": "superglue/rte", "superglue/rte": "glue/rte"}


@dataclass(frozen=True)
class SelectedRun:
    """The run that was selected for one task, with its validation score."""

    folder: RunFolder
    record: Record
    arm: str
    score: float | None
    #: How many of the arm's runs there were to choose from.
    among: int


def training_benchmark(benchmark: Benchmark) -> Benchmark:
    """Return the benchmark whose model predicts this one. Only for a diagnostic set is it another."""
    return BENCHMARKS[_TRAINING_TASKS.get(benchmark.name, benchmark.name)]


def choose_runs(
    suite: Suite, given: Sequence[TaskRun], arm: str | None, *, complete: bool
) -> dict[str, SelectedRun]:
    """Select for each task of the suite the run with the best validation score.

    Args:
        suite: GLUE or SuperGLUE.
        given: The finished runs to select from.
        arm: If given, only this arm's runs count.
        complete: Whether to refuse a suite in which some task has no run.

    Returns:
        The selected runs by task name.
    """
    runs = [
        run for run in given if run.record.language_model or run.record.command not in ("evaluate", "score")
    ]
    if arm is not None:
        if arm not in (arms := dict.fromkeys(run.arm for run in runs)):
            raise unknown("arm", arm, arms)
        runs = [run for run in runs if run.arm == arm]
    by_task = {benchmark.name: _runs_of_task(runs, benchmark.name) for benchmark in suite.benchmarks}
    _refuse_several_arms(by_task)
    missing = [task for task, task_runs in by_task.items() if not task_runs]
    if given and len(missing) == len(by_task):
        raise UsageError(
            "missing_task",
            f"No run{f' of the arm {arm}' if arm else ''} was trained on a task of {suite.name}. Give "
            "runs of `gluetune train`, or those of `gluetune evaluate` on a language model, or check the "
            "suite's name.",
        )
    if missing and complete:
        raise UsageError(
            "missing_task",
            f"The {suite.name} archive needs every task, and {f'the arm {arm} has' if arm else 'there is'} "
            f"no finished run of {', '.join(missing)}. Add the runs, or pass --fill majority.",
        )
    return {task: _best(task_runs) for task, task_runs in by_task.items() if task_runs}


def _runs_of_task(runs: Sequence[TaskRun], task: str) -> list[TaskRun]:
    """Return the runs of a task. Either suite's RTE falls back on the other's, which has the same rows."""
    task_runs = [run for run in runs if run.record.task.name == task]
    return task_runs or [run for run in runs if run.record.task.name == _SAME_ROWS.get(task)]


def _refuse_several_arms(by_task: dict[str, list[TaskRun]]) -> None:
    """Refuse runs from several arms on one task.

    Taking each task's best arm would submit a mixture of systems that nobody described.
    """
    arms = {task: dict.fromkeys(run.arm for run in task_runs) for task, task_runs in by_task.items()}
    if ambiguous := [task for task, task_runs in arms.items() if len(task_runs) > 1]:
        names = dict.fromkeys(name for task in ambiguous for name in arms[task])
        raise UsageError(
            "ambiguous_arm",
            f"Several arms have runs of {', '.join(ambiguous)}: {', '.join(map(repr, names))}. Choose one "
            "with --arm, or name only the runs to use.",
        )


def _best(runs: Sequence[TaskRun]) -> SelectedRun:
    """Select the run with the highest validation score. A tie goes to the lowest seed."""

    def preference(run: TaskRun) -> tuple[float, int]:
        score = _score(run)
        return -math.inf if score is None else score, -(run.seed or 0)

    best = max(runs, key=preference)
    return SelectedRun(best.run_folder, best.run_folder.read_predictor(), best.arm, _score(best), len(runs))


def _score(run: TaskRun) -> float | None:
    return run.record.result.score if run.record.result else None
