"""A user's runs as rows of the table, with the human baseline of their tasks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from gluetune.analysis.comparison.choosing import finished_runs
from gluetune.analysis.comparison.protocols import Protocols, epsilon_of
from gluetune.analysis.formats import sentence
from gluetune.analysis.published.entries import Entry, filed_split, filed_under
from gluetune.analysis.scoring import official_headline
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.runs.record import Record
from gluetune.tasks.catalog import BENCHMARKS, SUITES


def run_entries(paths: Sequence[Path], tasks: Sequence[str] | None) -> tuple[list[Entry], list[Notice]]:
    """A row for each run of `tasks`, or of any benchmark, and one for each arm that completes a suite."""
    wanted = set(map(filed_under, tasks or BENCHMARKS))
    found, notices = finished_runs(paths)
    runs = [run for run in found if filed_under(run.record.task.name) in wanted]
    if not runs:
        trained = ", ".join(dict.fromkeys(run.record.task.name for run in found))
        raise UsageError(
            "wrong_task",
            f"--with has runs of {trained}, and none of {tasks[0] if tasks else 'a benchmark'}. "
            "Give a run of the same task.",
        )
    entries = []
    for run in runs:
        if entry := _entry(run.record, run.arm, run.folder):
            entries.append(entry)
        else:
            notices.append(Notice("no_score", f"{run.folder} has no score, and is left out."))
    if not entries:
        raise UsageError(
            "no_score", f"{runs[0].folder} has no score to place. Score it with `gluetune evaluate --out`."
        )
    for suite in SUITES.keys() & set(tasks or SUITES):
        entries += _suite_entries(suite, entries)
    return entries, notices


def human_entries(runs: Sequence[Entry], published: Sequence[Entry]) -> list[Entry]:
    entries = []
    for name in dict.fromkeys(run.task for run in runs):
        if name in SUITES:
            if any(entry.task == name for entry in published):  # The boards list a suite's own.
                continue
            metric, score = name, fmean(benchmark.human or 0 for benchmark in SUITES[name].benchmarks)
        elif (human := BENCHMARKS[name].human) is not None:
            metric, score = official_headline(BENCHMARKS[name].task), human
        else:
            continue
        entries.append(
            Entry(kind="human", task=name, method="Human baseline", metric=metric, score=score, split="test")
        )
    return entries


def _entry(record: Record, arm: str, folder: Path) -> Entry | None:
    """The run by its benchmark's own metrics, whichever it made its headline."""
    if (result := record.result) is None:
        return None
    figures = [figure for name in record.task.metrics if (figure := result.metrics.get(name)) is not None]
    if len(figures) < len(record.task.metrics):
        return None
    metric = official_headline(record.task)
    padded = any(rows.n > rows.full_size for name, rows in record.data.items() if name in result.splits)
    split = "unofficial" if padded or not result.split else filed_split(record.task.name, result.split)
    return Entry(
        kind="run",
        task=filed_under(record.task.name),
        method=arm,
        backbone=record.backbone.id if record.backbone else None,
        epsilon=epsilon_of(record),
        setting=f"federated, {clients} clients" if (clients := record.protocol.clients) else None,
        metric=metric,
        score=fmean(figures),
        interval=result.interval if result.metric == metric else None,
        split="partial" if result.partial else split,
        caveat=_caveat(record),
        run=str(folder),
    )


def _caveat(record: Record) -> str | None:
    """All that is unusual in its protocol, as `compare` words it."""
    notes = Protocols({"": [record]}).notes("")
    return " ".join(map(sentence, notes)) or None


def _suite_entries(suite: str, runs: Sequence[Entry]) -> list[Entry]:
    tasks = {filed_under(benchmark.name) for benchmark in SUITES[suite].benchmarks}
    arms: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.task in tasks:
            arms[run.method, run.split][run.task].append(run.score)
    return [
        Entry(
            kind="run",
            task=suite,
            method=arm,
            metric=suite,
            score=fmean(map(fmean, scores.values())),
            split=split,
            caveat="The mean over the suite's tasks of the mean over this arm's runs.",
        )
        for (arm, split), scores in arms.items()
        if scores.keys() == tasks
    ]
