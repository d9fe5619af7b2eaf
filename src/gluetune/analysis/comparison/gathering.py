"""A whole comparison, from the folders of its runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from gluetune.analysis.comparison.arms import assign_arms, check_arms
from gluetune.analysis.comparison.contests import hold_contest, shared_task
from gluetune.analysis.comparison.entries import Entry, read_entries
from gluetune.analysis.comparison.means import over_tasks
from gluetune.analysis.comparison.protocols import scored_rows
from gluetune.analysis.comparison.results import Comparison, Skipped
from gluetune.analysis.comparison.verdicts import judge
from gluetune.analysis.grouping import grouped
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice, first_few
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics

_SAME_ROWS = "Score them on the same rows: the same --split, --limit, --validation and --data-seed."
_SAME_HALF = "With --select-on half a run is scored on the other half, so give it to all of them or to none."


def gather(places: Sequence[Path], baseline: str | None, metric: str | None, only: str | None) -> Comparison:
    entries, skipped = read_entries(places)
    if only is not None:
        entries = _on_task(only, entries)
    settings = assign_arms(entries)
    notices = list(check_arms(entries))
    skipped += [
        Skipped(run=str(entry.folder), reason=entry.trouble, arm=entry.arm, task=entry.task)
        for entry in entries
        if entry.trouble
    ]
    # A joint run is skipped once for each of its tasks.
    told = dict.fromkeys(f"{each.run} is left out. {each.reason}" for each in skipped)
    notices += [Notice("skipped_run", message) for message in told]
    usable = [entry for entry in entries if not entry.trouble]
    if not usable:
        raise UsageError("no_runs", f"No run has a score to compare. {skipped[0].run}: {skipped[0].reason}")
    baseline = None if baseline is None else _find_arm(baseline, usable)
    tasks = _in_usual_order(grouped(usable, lambda entry: entry.task))
    for runs in tasks.values():
        headline_metrics(shared_task(runs), metric)
    notices += _check_rows(tasks)
    notices += _remarks(tasks, baseline)

    failures = grouped(
        (entry for entry in entries if entry.trouble and not entry.is_copy), lambda entry: entry.task
    )
    contests = [hold_contest(runs, failures.get(task, []), metric) for task, runs in tasks.items()]
    means, about_means = over_tasks(contests)
    judged = [judge(contest, baseline) for contest in contests + means]
    return Comparison(
        tasks=[contest.heading for contest in contests + means],
        arms=[standing for standings, _ in judged for standing in standings],
        pairs=[pair for _, pairs in judged for pair in pairs],
        baseline=baseline,
        settings={entry.arm: settings[entry.arm] for entry in usable},
        skipped=skipped,
        warnings=[*notices, *(notice for contest in contests for notice in contest.notices), *about_means],
    )


def _on_task(spelled: str, entries: Sequence[Entry]) -> list[Entry]:
    tasks, benchmark = grouped(entries, lambda entry: entry.task), find_benchmark(spelled)
    if found := tasks.get(spelled) or tasks.get(benchmark.name if benchmark else Path(spelled).stem):
        return found
    raise unknown("task", spelled, tasks)


def _find_arm(name: str, entries: Sequence[Entry]) -> str:
    """The arm of that name, or else that of the run in that folder."""
    arms = dict.fromkeys(entry.arm for entry in entries)
    by_folder = {entry.folder.resolve(): entry.arm for entry in entries}
    if found := name if name in arms else by_folder.get(Path(name).resolve()):
        return found
    raise unknown("arm", name, arms)


def _in_usual_order(tasks: Mapping[str, list[Entry]]) -> dict[str, list[Entry]]:
    """Benchmarks in the order of their papers, then the rest as they came."""
    return {name: tasks[name] for name in [*BENCHMARKS, *tasks] if name in tasks}


def _check_rows(tasks: Mapping[str, Sequence[Entry]]) -> list[Notice]:
    """Arms on different rows get no verdict. If that leaves no verdict at all, there is no comparison."""
    messages, any_verdict = [], False
    for task, runs in tasks.items():
        for arm, own in grouped(runs, lambda entry: entry.arm).items():
            if odd := next((entry for entry in own if entry.rows != own[0].rows), None):
                message = f"The runs of {arm} on {task} cannot be averaged. {_other_rows(own[0], odd)}"
                raise UsageError("different_rows", f"{message} {_remedy(own)}")
        cohorts = sorted(grouped(runs, lambda entry: entry.rows).values(), key=len, reverse=True)
        first, *others = (cohort[0] for cohort in cohorts)
        any_verdict |= any(len({entry.arm for entry in cohort}) > 1 for cohort in cohorts)
        messages += [
            f"{other.arm} and {first.arm} cannot be compared on {task}. {_other_rows(first, other)}"
            for other in others
        ]
    if messages and not any_verdict:
        raise UsageError("different_rows", f"{messages[0]} {_remedy(chain(*tasks.values()))}")
    return [Notice("different_rows", message) for message in messages]


def _remedy(entries: Iterable[Entry]) -> str:
    halved = {entry.record.protocol.selected_on == "half" for entry in entries}
    return _SAME_HALF if len(halved) > 1 else _SAME_ROWS


def _other_rows(a: Entry, b: Entry) -> str:
    gold_a, gold_b = (
        {
            (split, own_id): label
            for split, sheet in enumerate(entry.sheets)
            for own_id, label in zip(sheet.ids, sheet.gold, strict=True)
        }
        for entry in (a, b)
    )
    if gold_a.keys() == gold_b.keys():
        changed = [own_id for split, own_id in gold_a if gold_a[split, own_id] != gold_b[split, own_id]]
        return (
            f"{a.folder} and {b.folder} have different gold labels on {len(changed):,} of their rows, "
            f"such as id {changed[0]!r}."
        )
    subsample = "" if a.record.protocol.complete and b.record.protocol.complete else " That is a subsample."
    a, b = sorted((a, b), key=lambda entry: not entry.record.protocol.complete)
    return (
        f"They were scored on different rows, with {len(gold_a.keys() & gold_b.keys()):,} ids in common: "
        f"{a.folder} on {scored_rows(a.record)}, and {b.folder} on {scored_rows(b.record)}.{subsample}"
    )


def _remarks(tasks: Mapping[str, Sequence[Entry]], baseline: str | None) -> Iterator[Notice]:
    arms = {task: {entry.arm for entry in runs} for task, runs in tasks.items()}
    if all(len(own) == 1 for own in arms.values()):
        yield Notice("one_arm", "No task has a second arm, so there are scores but no verdicts.")
    if absent := [task for task, own in arms.items() if baseline and baseline not in own and len(own) > 1]:
        yield Notice(
            "no_baseline", f"{baseline} has no run on {', '.join(absent)}, so all pairs are tested there."
        )
    for task, runs in tasks.items():
        if leaked := max(entry.leaked + entry.record.leak for entry in runs):
            yield Notice(
                "leak",
                f"{leaked:,} rows of {task} were training rows of at least one run, so the comparison uses "
                "only the rows that no run saw.",
            )
        if unchecked := [str(entry.folder) for entry in runs if _may_have_leaked(entry)]:
            yield Notice(
                "leak_unchecked",
                f"The rows of {task} were not checked against the training rows of {first_few(unchecked)}. "
                "If they overlap, those scores are too high. `gluetune evaluate --out` checks what it can.",
            )
        if len({str(entry.record.hardware) for entry in runs if entry.record.hardware}) > 1:
            yield Notice(
                "hardware_differs",
                f"The runs on {task} had different hardware, which affects time and memory.",
            )
        few = (warning for entry in runs for warning in entry.record.warnings if warning.code == "few_rows")
        if warning := next(few, None):
            yield Notice(warning.code, f"{task}: {warning.message}")


def _may_have_leaked(entry: Entry) -> bool:
    """An evaluation of format 1 scored a table without looking for the model's training rows in it."""
    record = entry.record
    if record.format == 1 and record.command == "evaluate" and record.task.columns:
        return record.protocol.trained_rows > 0
    return any(warning.code == "leak_unchecked" for warning in record.warnings)
