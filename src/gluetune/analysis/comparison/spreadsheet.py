"""Formats a comparison as rows for a spreadsheet."""

from collections.abc import Iterator
from typing import Any

from gluetune.analysis.comparison.results import Comparison, PairwiseTest
from gluetune.analysis.comparison.tables import label

_FOR_A = {"a": "better", "b": "worse"}
_FOR_B = {"a": "worse", "b": "better"}


def sheet_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield a row for each arm on each task, with its test against the baseline or else the best arm."""
    for summary in comparison.tasks:
        arms, pairs = comparison.on_task(summary.name)
        names = [arm.name for arm in arms]
        reference = comparison.baseline if comparison.baseline in names else names[0]
        for arm in arms:
            low, high = arm.interval or (None, None)
            tests = [_from_side_of(arm.name, pair) for pair in pairs if arm.name in (pair.a, pair.b)]
            yield {
                "task": label(summary),
                "metric": summary.metric,
                "positive": summary.positive,
                "arm": arm.name,
                "runs": arm.runs,
                "score": arm.score,
                "low": low,
                "high": high,
                "best_rank": arm.ranks[0],
                "worst_rank": arm.ranks[1],
                "collapsed": arm.collapsed,
                "failed": arm.failed,
                **arm.cost.model_dump(),
                "notes": arm.notes,
                "beats": [test["against"] for test in tests if test["verdict"] == "better"],
                **next((test for test in tests if test["against"] == reference), {}),
            }


def _from_side_of(arm: str, pair: PairwiseTest) -> dict[str, Any]:
    """Return a pair's test as spreadsheet cells, with the difference and verdict from one arm's side."""
    sign, other, words = (1, pair.b, _FOR_A) if arm == pair.a else (-1, pair.a, _FOR_B)
    low, high = sorted(sign * end for end in pair.interval) if pair.interval else (None, None)
    return {
        "against": other,
        "difference": pair.difference and sign * pair.difference,
        "difference_low": low,
        "difference_high": high,
        "p": pair.p,
        "verdict": words.get(pair.verdict, pair.verdict),
        "detectable": pair.detectable,
        "would_help": pair.would_help,
        "seeds_needed": pair.seeds_needed,
    }
