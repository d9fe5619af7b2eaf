"""Simulated clients, which take turns to train one copy of the model in this process."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Indices
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.federated import FederationOptions
from gluetune.privacy.accounts import Account, sample_rate
from gluetune.privacy.ledger import Ledger, Shard
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Client, Privacy
from gluetune.tasks.task import Example
from gluetune.training.checkpoints import Tensors
from gluetune.training.fedavg.clients import LocalClient, Upload
from gluetune.training.fedavg.rounds import Clients, federation_options, max_client_steps

# Calibrating the noise for a sampling rate takes seconds, so more rates than this are rounded up to a grid.
_MOST_RATES, _RATES_PER_DOUBLING = 8, 4
_NUMBER_BANDS = 5


@dataclass
class Simulation(Clients):
    """The clients of `--simulate-clients`, each of which holds a shard of `examples`."""

    examples: Sequence[Example]
    clients: int
    ledger: Ledger | None = None
    members: list[LocalClient] = field(init=False)
    _recipe: Recipe = field(init=False)

    def sizes(self) -> list[int]:
        """Return the shards' sizes as if the rows were split evenly, and refuse more clients than rows."""
        if self.clients > len(self.examples):
            raise UsageError(
                "too_many_clients",
                f"--simulate-clients {self.clients:,} is more than the {len(self.examples):,} training rows. "
                "Each client needs at least one.",
            )
        return [len(range(first, len(self.examples), self.clients)) for first in range(self.clients)]

    def enrol(
        self, recipe: Recipe, pretrained: Pretrained | None = None, *, resumed: bool = False
    ) -> list[Client]:
        """Partition the rows among the clients, and open each one's privacy account if there is a budget."""
        shards = partition_rows(
            self.examples, self.clients, recipe.batch_size, federation_options(recipe), recipe.data_seed
        )
        self._recipe = recipe
        self.members = [
            LocalClient(number, [self.examples[row] for row in shard], account)
            for number, (shard, account) in enumerate(zip(shards, self._accounts(shards), strict=True))
        ]
        return [Client(name=f"client {number}", rows=len(shard)) for number, shard in enumerate(shards, 1)]

    def start(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload]]:
        """Train each drawn client in turn, from `state`, and yield its number and upload."""
        return ((number, self.members[number].train(model, self._recipe, round, state)) for number in drawn)

    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        """Set each client's ε from its finished rounds, and return the worst client's guarantee."""
        spenders = []
        for client, member in zip(clients, self.members, strict=True):
            if member.account:
                steps = client.rounds * self._recipe.local_steps
                client.epsilon = member.account.spent(steps).epsilon
                spenders.append((client.epsilon, member.account, steps))
        if not spenders:
            return None
        _, account, steps = max(spenders, key=lambda spender: spender[0])
        return account.statement(steps)

    def _accounts(self, shards: Sequence[Indices]) -> Sequence[Account | None]:
        """Open a privacy account for each shard, or return None for each if the run is not private."""
        recipe = self._recipe
        if recipe.privacy is None or self.ledger is None:
            return [None] * len(shards)
        self.ledger.check()
        rates = [sample_rate(recipe.batch_size, len(shard)) for shard in shards]
        if len(set(rates)) > _MOST_RATES:
            grid_points = [math.ceil(math.log2(rate) * _RATES_PER_DOUBLING) for rate in rates]
            rates = [2 ** (point / _RATES_PER_DOUBLING) for point in grid_points]
        texts = [sorted(tuple(self.examples[row].fields.values()) for row in shard) for shard in shards]
        partition = hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
        steps = max_client_steps(recipe, len(shards))
        return [
            Account.calibrated(self.ledger, recipe.privacy, rate, steps, Shard(partition, str(number)))
            for number, rate in enumerate(rates)
        ]


def partition_rows(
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
