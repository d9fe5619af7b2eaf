"""Judging a contest: every pair's verdict, and every arm's standing."""

from itertools import combinations
from statistics import fmean

from gluetune.analysis.comparison.contests import Contender, Contest
from gluetune.analysis.comparison.protocols import epsilon_of
from gluetune.analysis.comparison.results import Pair, Spent, Standing
from gluetune.analysis.grouping import grouped
from gluetune.analysis.significance.differences import Difference, differences, distinct
from gluetune.analysis.significance.noise import ALPHA
from gluetune.analysis.significance.ranks import holm, rank_ranges

_Names = tuple[str, str]

_ONE_RUN = "a side has one run, so the verdict concerns that checkpoint, not its method"
_OTHER_PROTOCOL = "the protocols differ, so the gap may not be the methods' alone"
_OTHER_ROWS = "scored on different rows"
_CORRECTED_AWAY = "significant alone, but not among this many pairs"


def judge(contest: Contest, baseline: str | None) -> tuple[list[Standing], list[Pair]]:
    """Ranks come from all pairs. With a `baseline`, only its pairs are listed and corrected for."""
    arms = {each.name: each for each in contest.contenders}
    sign = 1 if contest.heading.higher_is_better else -1
    every = [(b, a) if a == baseline else (a, b) for a, b in combinations(arms, 2)]
    tested: dict[_Names, Difference] = {}
    testable = (pair for pair in every if arms[pair[0]].rows == arms[pair[1]].rows)
    for pairs in grouped(testable, lambda pair: arms[pair[0]].rows).values():
        tested |= zip(pairs, differences([(arms[a].runs, arms[b].runs) for a, b in pairs]), strict=True)

    leading = {(a, b) if sign * found.difference > 0 else (b, a): found.p for (a, b), found in tested.items()}
    ranks = rank_ranges(arms, leading)
    standings = [_standing(each, contest.heading.name, ranks[name]) for name, each in arms.items()]

    listed = [pair for pair in every if baseline in pair or baseline not in arms]
    family = [pair for pair in listed if pair in tested]
    adjusted = dict(zip(family, holm([tested[pair].p for pair in family]), strict=True))
    verdicts = []
    for a, b in listed:
        pair = _untested(contest, a, b)
        if (a, b) in tested:
            _decide(pair, tested[a, b], adjusted[a, b], sign, len(family))
            if pair.protocol:
                pair.notes.append(_OTHER_PROTOCOL)
            if any(len(distinct(arms[side].runs)) == 1 for side in (a, b)):
                pair.notes.append(_ONE_RUN)
        else:
            pair.notes.append(_OTHER_ROWS)
        verdicts.append(pair)
    return sorted(standings, key=lambda standing: -sign * standing.score), verdicts


def _untested(contest: Contest, a: str, b: str) -> Pair:
    protocol = [
        f"{task}: {told}" if contest.heading.mean_of else told
        for task, protocols in contest.protocols.items()
        for told in protocols.between(a, b)
    ]
    return Pair(a=a, b=b, task=contest.heading.name, verdict="incomparable", protocol=protocol)


def _decide(pair: Pair, found: Difference, p: float, sign: int, among: int) -> None:
    pair.difference, pair.interval, pair.p, pair.unadjusted_p = found.difference, found.interval, p, found.p
    pair.detectable = found.noise.detectable() if found.interval else None
    if p < ALPHA:
        pair.verdict = "a" if sign * found.difference > 0 else "b"
        return
    pair.verdict, alpha = "undecided", ALPHA
    if found.p < ALPHA:
        pair.notes.append(_CORRECTED_AWAY)
        alpha = ALPHA / among
    pair.seeds_needed = found.noise.seeds_to_detect(found.difference, alpha)
    pair.would_help = "seeds" if pair.seeds_needed else "rows"


def _standing(contender: Contender, task: str, ranks: tuple[int, int]) -> Standing:
    scores = [run.score for run in contender.runs]
    return Standing(
        name=contender.name,
        task=task,
        runs=len(scores),
        score=fmean(scores),
        interval=contender.interval,
        scores=scores,
        ranks=ranks,
        collapsed=contender.collapsed,
        failed=contender.failed,
        cost=_spent(contender),
        notes=contender.notes,
        folders=[str(entry.folder) for entry in contender.entries],
    )


def _spent(contender: Contender) -> Spent:
    """Over several tasks, a seed's times add up. A run that learned them together is counted once."""
    records = list({entry.folder: entry.record for entry in contender.entries}.values())
    costs = [record.cost for record in records if record.cost]
    epsilons = [own for record in records if (own := epsilon_of(record)) is not None]
    epsilon = max(epsilons) if len(epsilons) == len(records) else None
    if len(costs) < len(records):
        return Spent(epsilon=epsilon)
    return Spent(
        seconds=sum(cost.seconds for cost in costs) / len(contender.runs),
        peak_memory_mb=max(cost.peak_memory_mb for cost in costs),
        trained_values=max(cost.trained_values for cost in costs) if records[0].command == "train" else None,
        epsilon=epsilon,
    )
