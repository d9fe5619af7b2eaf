"""Many comparisons at once: Holm's correction, and the ranks that the significant ones allow."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from gluetune.analysis.significance.noise import ALPHA

_Name = TypeVar("_Name", bound=Hashable)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values, in the order given. Any false win among them has a chance of at most α."""
    adjusted = list(p_values)
    highest = 0.0
    for smaller, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - smaller) * p_values[position])
        adjusted[position] = min(highest, 1.0)
    return adjusted


def rank_ranges(
    names: Iterable[_Name], p_values: Mapping[tuple[_Name, _Name], float]
) -> dict[_Name, tuple[int, int]]:
    """Each one's best and worst rank, from the unadjusted p-value of every pair, as (leader, trailer).

    "Cannot tell" is not transitive, so there is no honest single rank, and no groups of equals either.
    """
    everyone = list(names)
    decided = [pair for pair, p in zip(p_values, holm(list(p_values.values())), strict=True) if p < ALPHA]
    wins, losses = Counter(winner for winner, _ in decided), Counter(loser for _, loser in decided)
    return {name: (1 + losses[name], len(everyone) - wins[name]) for name in everyone}
