"""Which scores can be set side by side, and which of the gaps between them are noise."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from pydantic import BaseModel

from gluetune.analysis.grouping import grouped
from gluetune.analysis.published.conditions import plain
from gluetune.analysis.published.entries import Entry, Verdict
from gluetune.analysis.published.noise import clearly_above, interval, margin, noise_between, rows_scored

#: Splits that say nothing of which rows were scored, so two scores on one of them are not on the same rows.
UNSHARED = ("unknown", "partial", "unofficial")


class Group(BaseModel):
    """The scores of one task on the same rows, by the same metric."""

    task: str
    split: str
    metric: str
    n: int | None
    #: The largest gap below the best published score that the choice of rows explains.
    noise: float | None = None
    #: Of the gaps between published neighbours, how many there are and how many are noise.
    gaps: int = 0
    gaps_inside_noise: int = 0

    def holds(self, entry: Entry) -> bool:
        return entry.scale == (self.task, self.split, self.metric)

    @property
    def title(self) -> str:
        return f"{self.split}{f' ({self.n:,} rows)' if self.n else ''}, {self.metric}"

    @property
    def finding(self) -> str:
        if self.split in UNSHARED:
            return "These scores cannot be set against any other."
        if self.noise is None or not self.gaps:
            return "The noise in this metric cannot be told from a score alone." if self.gaps else ""
        return (
            f"{self.gaps_inside_noise} of the {self.gaps} gaps between published neighbours lie inside the "
            f"noise, which at the top is about {self.noise:.1f} points."
        )


def rank(entries: Iterable[Entry]) -> list[Group]:
    """Give each entry its interval and its range of ranks. The groups that hold a run come first."""
    by_scale = grouped(entries, lambda entry: entry.scale)
    ordered = sorted(by_scale.values(), key=lambda own: (all(each.kind != "run" for each in own), -len(own)))
    return [_ranked(own) for own in ordered]


def _ranked(entries: Sequence[Entry]) -> Group:
    task, split, metric = entries[0].scale
    group = Group(task=task, split=split, metric=metric, n=rows_scored(task, split))
    published = sorted((each for each in entries if each.kind == "published"), key=lambda each: -each.score)
    group.gaps = 0 if split in UNSHARED else max(len(published) - 1, 0)
    if margin(entries[0]) is None:
        return group
    for entry in entries:
        if entry.kind == "published":
            entry.interval = interval(entry)
        better = sum(clearly_above(other, entry) for other in entries)
        worse = sum(clearly_above(entry, other) for other in entries)
        entry.ranks = 1 + better, len(entries) - worse
    if published:
        group.noise = noise_between(published[0], published[0])
        group.gaps_inside_noise = sum(not clearly_above(*pair) for pair in pairwise(published))
    return group


def set_against_runs(entries: Sequence[Entry], runs: Sequence[Entry]) -> None:
    """Judge every entry against the first run of its task."""
    firsts = {run.task: run for run in reversed(runs)}
    for entry in entries:
        if (run := firsts.get(entry.task)) and entry is not run:
            entry.comparable = entry.scale == run.scale and entry.split not in UNSHARED
            entry.differences = _differences(entry, run)
            if entry.comparable:
                entry.gap = round(entry.score - run.score, 2)
            entry.verdict = _verdict(entry, run)


def _verdict(entry: Entry, run: Entry) -> Verdict:
    if not entry.comparable:
        return "not comparable"
    if noise_between(entry, run) is None:
        return "noise unknown"
    return "higher" if clearly_above(entry, run) else "lower" if clearly_above(run, entry) else "inside noise"


def _differences(entry: Entry, run: Entry) -> list[str]:
    """Other rows or another metric rule a comparison out. The rest only say what else a gap may be due to."""
    models = [plain((each.backbone or "").rpartition("/")[2]) for each in (entry, run)]
    differs = {
        "rows": entry.split != run.split or entry.split in UNSHARED,
        "metric": entry.metric != run.metric,
        "backbone": all(models) and models[0] != models[1],
        # A run's ε is what it spent, a little under the round figure that it was given.
        "epsilon": round(entry.epsilon or -1, 1) != round(run.epsilon or -1, 1),
        "federation": entry.federated != run.federated,
    }
    return [name for name, holds in differs.items() if holds]
