"""The finished runs among some folders, and which of them answers each task of a suite."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gluetune.analysis.comparison.arms import assign_arms
from gluetune.analysis.comparison.entries import Entry, read_entries
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.benchmark import Benchmark, Suite
from gluetune.tasks.catalog import BENCHMARKS

_TAUGHT_BY = {"glue/ax": "glue/mnli", "superglue/axb": "superglue/rte", "superglue/axg": "superglue/rte"}
_SAME_ROWS = {"glue/rte": "superglue/rte", "superglue/rte": "glue/rte"}


@dataclass(frozen=True)
class Choice:
    folder: RunFolder
    record: Record
    arm: str
    score: float | None
    #: How many of the arm's runs there were to choose from.
    among: int


def taught_by(benchmark: Benchmark) -> Benchmark:
    """The benchmark whose model answers this one: itself, unless it is a diagnostic set."""
    return BENCHMARKS[_TAUGHT_BY.get(benchmark.name, benchmark.name)]


def finished_runs(paths: Sequence[Path]) -> tuple[list[Entry], list[Notice]]:
    """The runs in or under `paths`, each task apart, in the arms that `compare` would put them in."""
    runs, unreadable = read_entries(paths)
    assign_arms(runs)
    left_out = {each.run: each.reason for each in unreadable}
    left_out |= {str(run.folder): str(run.trouble) for run in runs if run.record.status != "finished"}
    finished = [run for run in runs if run.record.status == "finished"]
    if left_out and not finished:
        folder, reason = next(iter(left_out.items()))
        raise UsageError("no_runs", f"There is no finished run. {folder}: {reason}")
    notices = [Notice("skipped_run", f"{run} is left out. {reason}") for run, reason in left_out.items()]
    return finished, notices


def choose_runs(
    suite: Suite, given: Sequence[Entry], arm: str | None, *, complete: bool
) -> dict[str, Choice]:
    """By task, the run of `arm` with the best validation score. With `complete`, every task needs one."""
    runs = [run for run in given if run.record.command not in ("evaluate", "score")]
    if arm is not None:
        if arm not in (arms := dict.fromkeys(run.arm for run in runs)):
            raise unknown("arm", arm, arms)
        runs = [run for run in runs if run.arm == arm]
    by_task = {benchmark.name: _of_task(runs, benchmark.name) for benchmark in suite.benchmarks}
    _refuse_rivals(by_task)
    missing = [task for task, own in by_task.items() if not own]
    if given and len(missing) == len(by_task):
        raise UsageError(
            "missing_task",
            f"No run{f' of the arm {arm}' if arm else ''} was trained on a task of {suite.name}. Give "
            "runs of `gluetune train`, or check the suite's name.",
        )
    if missing and complete:
        raise UsageError(
            "missing_task",
            f"The {suite.name} archive needs every task, and {f'the arm {arm} has' if arm else 'there is'} "
            f"no finished run of {', '.join(missing)}. Add the runs, or pass --fill majority.",
        )
    return {task: _best(own) for task, own in by_task.items() if own}


def _of_task(runs: Sequence[Entry], task: str) -> list[Entry]:
    own = [run for run in runs if run.record.task.name == task]
    return own or [run for run in runs if run.record.task.name == _SAME_ROWS.get(task)]


def _refuse_rivals(by_task: dict[str, list[Entry]]) -> None:
    """Taking each task's best arm would submit a system that nobody described."""
    arms = {task: dict.fromkeys(run.arm for run in own) for task, own in by_task.items()}
    if contested := [task for task, own in arms.items() if len(own) > 1]:
        names = dict.fromkeys(name for task in contested for name in arms[task])
        raise UsageError(
            "ambiguous_arm",
            f"Several arms have runs of {', '.join(contested)}: {', '.join(map(repr, names))}. Choose one "
            "with --arm, or name only the runs to use.",
        )


def _best(runs: Sequence[Entry]) -> Choice:
    def merit(run: Entry) -> tuple[float, int]:
        score = _score(run)
        return -math.inf if score is None else score, -(run.seed or 0)

    best = max(runs, key=merit)
    return Choice(best.run, best.run.read_trained(), best.arm, _score(best), len(runs))


def _score(run: Entry) -> float | None:
    return run.record.result.score if run.record.result else None
