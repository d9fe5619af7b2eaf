"""Clients that take turns on one copy of the model."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Indices
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.privacy.accounts import Account, sample_rate
from gluetune.privacy.ledger import Holder, Ledger
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Client, Privacy
from gluetune.tasks.task import Example
from gluetune.training.checkpoints import Tensors
from gluetune.training.fedavg.clients import Member, Upload
from gluetune.training.fedavg.rounds import Clients, most_steps, options_of
from gluetune.training.fedavg.shards import deal

# Calibrating takes seconds, so among more sizes than this, each rate is accounted as the next of a few.
_MOST_RATES, _RATES_PER_DOUBLING = 8, 4


@dataclass
class Simulation(Clients):
    examples: Sequence[Example]
    clients: int
    ledger: Ledger | None = None
    members: list[Member] = field(init=False)
    _recipe: Recipe = field(init=False)

    def sizes(self) -> list[int]:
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
        hands = deal(self.examples, self.clients, recipe.batch_size, options_of(recipe), recipe.data_seed)
        self._recipe = recipe
        self.members = [
            Member(number, [self.examples[row] for row in hand], account)
            for number, (hand, account) in enumerate(zip(hands, self._accounts(hands), strict=True))
        ]
        return [Client(name=f"client {own.number + 1}", rows=len(own.examples)) for own in self.members]

    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload]]:
        return ((number, self.members[number].train(model, self._recipe, round, state)) for number in drawn)

    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        spenders = [
            (client, member.account, client.rounds * self._recipe.local_steps)
            for client, member in zip(clients, self.members, strict=True)
            if member.account
        ]
        for client, account, steps in spenders:
            client.epsilon = account.spent(steps).epsilon
        if not spenders:
            return None
        _, account, steps = max(spenders, key=lambda spender: spender[0].epsilon or 0.0)
        return account.statement(steps)

    def _accounts(self, hands: Sequence[Indices]) -> Sequence[Account | None]:
        recipe = self._recipe
        if recipe.privacy is None or self.ledger is None:
            return [None] * len(hands)
        self.ledger.check()
        rates = [sample_rate(recipe.batch_size, len(hand)) for hand in hands]
        if len(set(rates)) > _MOST_RATES:
            rates = [
                2 ** (math.ceil(math.log2(own) * _RATES_PER_DOUBLING) / _RATES_PER_DOUBLING) for own in rates
            ]
        held = [sorted(tuple(self.examples[row].fields.values()) for row in hand) for hand in hands]
        division = hashlib.sha256(ascii(held).encode()).hexdigest()[:16]
        steps = most_steps(recipe, len(hands))
        return [
            Account.calibrated(self.ledger, recipe.privacy, rate, steps, Holder(division, str(number)))
            for number, rate in enumerate(rates)
        ]
