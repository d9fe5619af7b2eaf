"""A comparison as rows for a spreadsheet: one for each arm on each task."""

from collections.abc import Iterator
from typing import Any

from gluetune.analysis.comparison.results import Comparison, Pair
from gluetune.analysis.comparison.tables import label

_FOR_A = {"a": "better", "b": "worse"}
_FOR_B = {"a": "worse", "b": "better"}


def sheet_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Each arm is set against the baseline or, without one, against the task's best score."""
    for heading in comparison.tasks:
        standings = [each for each in comparison.arms if each.task == heading.name]
        pairs = [each for each in comparison.pairs if each.task == heading.name]
        names = [each.name for each in standings]
        rival = comparison.baseline if comparison.baseline in names else names[0]
        for each in standings:
            low, high = each.interval or (None, None)
            own = [_seen_by(each.name, pair) for pair in pairs if each.name in (pair.a, pair.b)]
            yield {
                "task": label(heading),
                "metric": heading.metric,
                "positive": heading.positive,
                "arm": each.name,
                "runs": each.runs,
                "score": each.score,
                "low": low,
                "high": high,
                "best_rank": each.ranks[0],
                "worst_rank": each.ranks[1],
                "collapsed": each.collapsed,
                "failed": each.failed,
                **each.cost.model_dump(),
                "notes": each.notes,
                "beats": [seen["against"] for seen in own if seen["verdict"] == "better"],
                **next((seen for seen in own if seen["against"] == rival), {}),
            }


def _seen_by(arm: str, pair: Pair) -> dict[str, Any]:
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
