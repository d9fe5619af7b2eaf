"""Partitioning a data set's rows among simulated clients."""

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
    """Partition rows among clients, either evenly (IID) or with Dirichlet label skew (non-IID).

    Returns:
        Each client's row numbers, sorted. Every row goes to exactly one client, and no client is empty.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(examples))
    if options.split == "even":
        return [np.sort(shard) for shard in np.array_split(order, clients)]
    # Every client gets one batch first, since resampling until all have one may never end.
    first, rest = np.split(order, [clients * min(batch_size, len(examples) // clients)])
    shards = [[batch] for batch in np.split(first, clients)]
    for rows in _by_class(examples, rest):
        proportions = rng.dirichlet(np.full(clients, options.concentration))
        cuts = (np.cumsum(proportions)[:-1] * len(rows)).round().astype(int)
        for shard, portion in zip(shards, np.split(rows, cuts), strict=True):
            shard.append(portion)
    return [np.sort(np.concatenate(shard)) for shard in shards]


def _by_class(examples: Sequence[Example], rows: Indices) -> list[Indices]:
    """Group `rows` by their label. Regression labels are grouped into five quantiles."""
    labels = [examples[row].label for row in rows]
    if labels and isinstance(labels[0], float):
        return np.array_split(rows[np.argsort(np.array(labels), kind="stable")], _NUMBER_BANDS)
    classes: dict[Hashable, list[int]] = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        classes[None if examples[row].choices and isinstance(label, tuple) else label].append(row)
    return [np.array(members) for members in classes.values()]
