"""The server's side of FedAvg: sample clients, send them the weights, and average what they return."""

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
from gluetune.training.build import clocks
from gluetune.training.checkpoints import Tensors, as_tensor, from_tensor
from gluetune.training.fedavg.clients import Upload, load, snapshot, uploaded_names, why_unusable
from gluetune.training.loop import StepResult
from gluetune.training.pieces import pieces
from gluetune.training.strategies import Stalled, Strategy


class Clients(ABC):
    """The server's interface to a federation's clients, simulated or remote. They are numbered from 0."""

    @abstractmethod
    def sizes(self) -> list[int]:
        """Return each client's number of rows, before the recipe is known. Only the sum has to be exact."""

    @abstractmethod
    def enrol(
        self, recipe: Recipe, pretrained: Pretrained | None = None, *, resumed: bool = False
    ) -> list[Client]:
        """Prepare the clients for a run before any model loads, and refuse a run that they cannot do.

        Args:
            recipe: The run's resolved settings.
            pretrained: The pretrained model, which remote clients must have too.
            resumed: Whether the run continues from a checkpoint.

        Returns:
            Each client's name and number of rows.
        """

    def start(self, recipe: Recipe) -> None:  # noqa: B027
        """Take the final recipe, which may have gained a measured rate or source runs since `enrol`."""

    @abstractmethod
    def exchange(
        self, model: Model, round: int, drawn: Sequence[int], state: Tensors
    ) -> Iterator[tuple[int, Upload | str]]:
        """Send the server's weights to some clients, and collect the results of their local training.

        Args:
            model: The server's model, which simulated clients train in place.
            round: The round's number, from 0.
            drawn: The numbers of the clients that take part.
            state: The trainable tensors at the start of the round.

        Yields:
            In the order of `drawn`, each client's number with its upload, or with the reason that it sent
            none.
        """

    @abstractmethod
    def privacy(self, clients: Sequence[Client]) -> Privacy | None:
        """Set each client's ε, and return the guarantee of the one that spent most, or None without DP."""


def federation_options(recipe: Recipe) -> FederationOptions:
    """Return the recipe's `federation.*` options."""
    ((_, options),) = pieces(recipe, "course")
    return cast(FederationOptions, options)


def sample_clients(recipe: Recipe, clients: int, round: int) -> list[int]:
    """Sample the clients that take part in a round. The result depends only on the seed and the round."""
    count = max(1, math.floor(federation_options(recipe).share * clients + 1e-9))
    rng = np.random.default_rng(derive(recipe.seed, "clients", round))
    return sorted(rng.choice(clients, count, replace=False).tolist())


def max_client_steps(recipe: Recipe, clients: int) -> int:
    """Return how many steps the most often sampled client takes, which the noise must be enough for.

    Sampling clients does not amplify privacy, because the server knows whom it sampled.
    """
    rounds = range(recipe.steps // recipe.local_steps)
    turns = Counter(client for round in rounds for client in sample_clients(recipe, clients, round))
    return max(turns.values(), default=0) * recipe.local_steps


class _RunningMean:
    """A running weighted mean of uploads, whose memory does not grow with the number of clients."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        self._weight += weight
        for name, tensor in tensors.items():
            total = self._sums.setdefault(name, torch.zeros_like(tensor, dtype=torch.float64))
            total.add_(tensor, alpha=weight)

    def result(self) -> Tensors:
        return {name: total / self._weight for name, total in self._sums.items()}


class FedAvg(Strategy):
    """Trains by federated averaging. A checkpoint can be saved after each round."""

    def __init__(self, model: Model, recipe: Recipe, clients: Clients, records: list[Client]) -> None:
        self.model, self.recipe, self.clients = model, recipe, clients
        self.options = federation_options(recipe)
        self.stats = Federation(clients=records)
        clients.start(recipe)

    def advance(self, start: int) -> Generator[StepResult, None, None]:
        """Run the rounds from step `start` on, and yield one result after each."""
        length = self.recipe.local_steps
        for round in range(start // length, self.recipe.steps // length):
            state = snapshot(self.model)
            try:
                averaged, loss, rows = self._run_round(round, state)
                state |= averaged
            finally:
                load(self.model, state)  # Simulated clients train this very model.
            self.stats.rounds += 1
            yield StepResult(next(clocks(self.recipe, (round + 1) * length - 1)), loss, rows)

    def _run_round(self, round: int, state: Tensors) -> tuple[Tensors, float | None, int]:
        """Run one round from the weights `state`. Bad uploads are left out, and too many raise `Stalled`.

        Returns:
            The averaged tensors, the clients' mean loss if any is known, and how many examples they trained
            on.
        """
        recipe, clients = self.recipe, self.stats.clients
        drawn = sample_clients(recipe, len(clients), round)
        expected = {name: state[name] for name in uploaded_names(self.model, recipe, round)}
        average, losses, rows = _RunningMean(), [], 0
        for number, upload in self.clients.exchange(self.model, round, drawn, state):
            client = clients[number]
            self.stats.bytes_received += _count_bytes(state)
            if not isinstance(upload, str):
                upload = why_unusable(upload.tensors, expected) or upload
            if isinstance(upload, str):
                client.failures += 1
                log.warning("Round %s goes without %s: %s.", round + 1, client.name, upload)
                continue
            client.rows = upload.rows or client.rows
            client.bytes_sent += _count_bytes(expected)
            self.stats.bytes_sent += _count_bytes(expected)
            average.add(upload.tensors, client.rows if self.options.weighting == "size" else 1)
            losses.append(upload.loss)
            rows += recipe.local_steps * min(recipe.batch_size, client.rows)
        if len(losses) < self.options.quorum * len(drawn):
            raise Stalled(
                "too_few_clients",
                f"Only {len(losses)} of {len(drawn)} clients sent a usable upload in round {round + 1}. "
                "Bring them back, or lower --lr if their values were not finite, and repeat with --resume.",
            )
        for number in drawn:  # Only finished rounds count here. The ledger also counts repeated ones.
            clients[number].rounds += 1
        known = [loss for loss in losses if loss is not None and math.isfinite(loss)]
        return average.result(), float(np.mean(known)) if known else None, rows

    def state(self, *, finished: bool) -> dict[str, Tensors]:
        return {"model": self.model.saved(), "rounds": {"tally": as_tensor(self.stats)}}

    def restore(self, sections: Mapping[str, Tensors], *, finished: bool) -> None:
        self.model.restore(sections["model"])
        self.stats = from_tensor(Federation, sections["rounds"]["tally"])

    def conclude(self, record: Record, steps: int) -> None:
        """Record the federation's traffic and privacy, and warn of any uploads that were left out."""
        record.federation, record.protocol.clients = self.stats, len(self.stats.clients)
        record.privacy = self.clients.privacy(self.stats.clients)
        if failed := [client for client in self.stats.clients if client.failures]:
            names = ", ".join(f"{client.name} ({client.failures})" for client in failed[:10])
            total = sum(client.failures for client in failed)
            record.warnings.append(
                Notice("left_out", f"{total:,} uploads were missing or left out: {names}.")
            )


def _count_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
