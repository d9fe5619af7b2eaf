"""Handles multiple comparisons with the Holm correction, and derives ranks from the significant ones."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from gluetune.analysis.significance.variance import ALPHA

_Name = TypeVar("_Name", bound=Hashable)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values in the order given, which control the family-wise error rate."""
    adjusted = list(p_values)
    highest = 0.0
    for smaller, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - smaller) * p_values[position])
        adjusted[position] = min(highest, 1.0)
    return adjusted


def rank_ranges(
    names: Iterable[_Name], p_values: Mapping[tuple[_Name, _Name], float]
) -> dict[_Name, tuple[int, int]]:
    """Return the best and worst rank of each name that the significant comparisons allow.

    "Not significantly different" is not transitive, so neither single ranks nor groups of ties exist.

    Args:
        names: Everything to be ranked.
        p_values: The unadjusted p-value of each pair, keyed by the better name and then the worse.
    """
    all_names = list(names)
    decided = [pair for pair, p in zip(p_values, holm(list(p_values.values())), strict=True) if p < ALPHA]
    wins, losses = Counter(winner for winner, _ in decided), Counter(loser for _, loser in decided)
    return {name: (1 + losses[name], len(all_names) - wins[name]) for name in all_names}
