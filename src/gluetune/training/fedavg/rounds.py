"""The server's side: draw clients, send them the weights, and average what comes back."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.messages import Notice, log
from gluetune.methods.federated import FederationOptions
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Client, Federation, Privacy, Record
from gluetune.training.build import clocks, pieces
from gluetune.training.checkpoints import Tensors, as_tensor, from_tensor
from gluetune.training.fedavg.clients import Upload, fault_in, load, snapshot, uploaded_names
from gluetune.training.loop import StepResult
from gluetune.training.strategies import Stalled, Strategy


class Clients(ABC):
    """The clients, wherever they are. Each is known by its number."""

    @abstractmethod
    def sizes(self) -> list[int]:
        """The clients' rows, as near as they are known before there is a recipe. The sum is exact."""

    @abstractmethod
    def enrol(
        self, recipe: Recipe, pretrained: Pretrained | None = None, *, resumed: bool = False
    ) -> list[Client]:
        """Each client's name and size. Runs before a model loads, and refuses what cannot work."""

    @abstractmethod
    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload | str]]:
        """Have the `drawn` train from `state`. In their order, each one's upload or why it has none."""

    @abstractmethod
    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        """Fill in each client's ε, and return the statement of the one that spent the most."""


def options_of(recipe: Recipe) -> FederationOptions:
    ((_, options),) = pieces(recipe, "course")
    return cast(FederationOptions, options)


def draw(recipe: Recipe, clients: int, round: int) -> list[int]:
    count = max(1, math.floor(options_of(recipe).share * clients + 1e-9))
    draws = np.random.default_rng(derive(recipe.seed, "clients", round))
    return sorted(draws.choice(clients, count, replace=False).tolist())


def most_steps(recipe: Recipe, clients: int) -> int:
    """Those of the client that is drawn most often. Being drawn by chance hides nothing from the server."""
    rounds = range(recipe.steps // recipe.local_steps)
    turns = Counter(client for round in rounds for client in draw(recipe, clients, round))
    return max(turns.values(), default=0) * recipe.local_steps


class Average:
    """A weighted mean that holds one upload at a time, so that memory does not grow with the clients."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        self._weight += weight
        for name, tensor in tensors.items():
            self._sums.setdefault(name, torch.zeros_like(tensor, dtype=torch.float64)).add_(
                tensor, alpha=weight
            )

    def result(self) -> Tensors:
        return {name: total / self._weight for name, total in self._sums.items()}


class FedAvg(Strategy):
    def __init__(self, model: Model, recipe: Recipe, cohort: Clients, clients: list[Client]) -> None:
        self.model, self.recipe, self.cohort = model, recipe, cohort
        self.options = options_of(recipe)
        self.tally = Federation(clients=clients)

    def advance(self, start: int) -> Generator[StepResult, None, None]:
        length = self.recipe.local_steps
        for round in range(start // length, self.recipe.steps // length):
            state = snapshot(self.model)
            try:
                averaged, loss, rows = self._play(round, state)
                state |= averaged
            finally:
                load(self.model, state)  # Simulated clients train this very model.
            self.tally.rounds += 1
            yield StepResult(next(clocks(self.recipe, (round + 1) * length - 1)), loss, rows)

    def _play(self, round: int, state: Tensors) -> tuple[Tensors, float | None, int]:
        """The average of the uploads, their mean loss, and the rows that they stand for."""
        recipe, clients = self.recipe, self.tally.clients
        drawn = draw(recipe, len(clients), round)
        expected = {name: state[name] for name in uploaded_names(self.model, recipe, round)}
        average, losses, rows = Average(), [], 0
        for number, upload in self.cohort.exchange(self.model, round, drawn, state):
            client = clients[number]
            self.tally.bytes_received += _size(state)
            if not isinstance(upload, str):
                upload = fault_in(upload.tensors, expected) or upload
            if isinstance(upload, str):
                client.failures += 1
                log.warning("Round %s goes without %s: %s.", round + 1, client.name, upload)
                continue
            client.rows = upload.rows or client.rows
            client.bytes_sent += _size(expected)
            self.tally.bytes_sent += _size(expected)
            average.add(upload.tensors, client.rows if self.options.weighting == "size" else 1)
            losses.append(upload.loss)
            rows += recipe.local_steps * min(recipe.batch_size, client.rows)
        if len(losses) < self.options.quorum * len(drawn):
            raise Stalled(
                "too_few_clients",
                f"Only {len(losses)} of {len(drawn)} clients sent a usable upload in round {round + 1}. "
                "Bring them back, or lower --lr if their values were not finite, and repeat with --resume.",
            )
        for number in drawn:  # Not before, since a round that is done again is the ledger's to count twice.
            clients[number].rounds += 1
        known = [loss for loss in losses if loss is not None and math.isfinite(loss)]
        return average.result(), float(np.mean(known)) if known else None, rows

    def state(self, *, finished: bool) -> dict[str, Tensors]:
        return {"model": self.model.saved(), "rounds": {"tally": as_tensor(self.tally)}}

    def restore(self, sections: Mapping[str, Tensors], *, finished: bool) -> None:
        self.model.restore(sections["model"])
        self.tally = from_tensor(Federation, sections["rounds"]["tally"])

    def conclude(self, record: Record, steps: int) -> None:
        record.federation, record.protocol.clients = self.tally, len(self.tally.clients)
        record.privacy = self.cohort.privacy(self.tally.clients)
        if failed := [client for client in self.tally.clients if client.failures]:
            names = ", ".join(f"{client.name} ({client.failures})" for client in failed[:10])
            message = (
                f"{sum(client.failures for client in failed):,} uploads were missing or left out: {names}."
            )
            record.warnings.append(Notice("left_out", message))


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
