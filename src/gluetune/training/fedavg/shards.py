"""Dealing a data set's rows to simulated clients."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from gluetune.core.batch import Indices
from gluetune.methods.federated import FederationOptions
from gluetune.tasks.task import Example

_NUMBER_BANDS = 5


def deal(
    examples: Sequence[Example], clients: int, batch_size: int, options: FederationOptions, seed: int
) -> list[Indices]:
    """Each client's row numbers, in order. Every row goes to exactly one client, and no client is empty."""
    draws = np.random.default_rng(seed)
    order = draws.permutation(len(examples))
    if options.split == "even":
        return [np.sort(own) for own in np.array_split(order, clients)]
    # One batch each comes first. Drawing again until no client is short would never end for a thousand.
    first, rest = np.split(order, [clients * min(batch_size, len(examples) // clients)])
    hands = [[own] for own in np.split(first, clients)]
    for rows in _by_class(examples, rest):
        shares = draws.dirichlet(np.full(clients, options.concentration))
        cuts = (np.cumsum(shares)[:-1] * len(rows)).round().astype(int)
        for hand, own in zip(hands, np.split(rows, cuts), strict=True):
            hand.append(own)
    return [np.sort(np.concatenate(hand)) for hand in hands]


def _by_class(examples: Sequence[Example], rows: Indices) -> list[Indices]:
    """Numbers count as five classes of equal size."""
    labels = [examples[row].label for row in rows]
    if labels and isinstance(labels[0], float):
        return np.array_split(rows[np.argsort(np.array(labels), kind="stable")], _NUMBER_BANDS)
    classes: dict[Hashable, list[int]] = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        classes[None if examples[row].choices and isinstance(label, tuple) else label].append(row)
    return [np.array(own) for own in classes.values()]
