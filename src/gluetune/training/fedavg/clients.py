"""A client's local training in one round of FedAvg. Simulated clients and real sites both run this."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch

from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.privacy.accounts import Account
from gluetune.recipes.recipe import Recipe
from gluetune.tasks.task import Example
from gluetune.training.build import clocks
from gluetune.training.checkpoints import Tensors
from gluetune.training.strategies import SingleProcess


class Upload(NamedTuple):
    """What a client sends to the server after a round: the tensors that it trained, and its loss."""

    tensors: Tensors
    #: The mean loss over the round's steps, or None under differential privacy.
    loss: float | None
    #: The client's size, where the server may not know it yet, as for a site that joined late.
    rows: int | None = None


@dataclass(frozen=True)
class LocalClient:
    """One client's training rows and, under differential privacy, its privacy account."""

    #: The client's index. With the run's seed, it decides the order of the client's rows and its dropout.
    number: int
    examples: Sequence[Example]
    account: Account | None = None

    def train(self, model: Model, recipe: Recipe, round: int, state: Tensors) -> Upload:
        """Load the server's weights `state` into `model`, and take a round's steps with a new optimiser."""
        load(model, state)
        overrides = {
            "seed": derive(recipe.seed, "client", self.number),
            "batch_size": min(recipe.batch_size, len(self.examples)),
            "privacy": self.account and self.account.budget,
        }
        strategy = SingleProcess(model, recipe.model_copy(update=overrides), self.examples, self.account)
        steps = strategy.through(clocks(recipe, round * recipe.local_steps, (round + 1) * recipe.local_steps))
        losses = [result.loss for result in steps if result.loss is not None]
        trained = snapshot(model, uploaded_names(model, recipe, round))
        return Upload(trained, fmean(map(float, losses)) if losses else None)


def uploaded_names(model: Model, recipe: Recipe, round: int) -> list[str]:
    """Return the names of the tensors that train in any step of a round, which a client uploads."""
    trained, names = model.trained(), set()
    for clock in clocks(recipe, round * recipe.local_steps, (round + 1) * recipe.local_steps):
        with model.at(clock):
            names |= {name for name, parameter in trained.items() if parameter.requires_grad}
    return sorted(names)


def snapshot(model: Model, names: Sequence[str] | None = None) -> Tensors:
    """Copy the model's trainable tensors, or only those in `names`, to the CPU."""
    trained = model.trained()
    wanted = trained if names is None else names
    return {name: trained[name].detach().to("cpu", copy=True) for name in wanted}


@torch.no_grad()
def load(model: Model, state: Tensors) -> None:
    """Overwrite the model's trainable tensors, in place, with those in `state`."""
    for name, parameter in model.trained().items():
        parameter.copy_(state[name])


def why_unusable(tensors: Tensors, expected: Tensors) -> str | None:
    """Return why received `tensors` are unusable, or None if they are finite and shaped like `expected`."""
    if tensors.keys() != expected.keys():
        return "it has other tensors than the round trains"
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape or tensor.dtype != expected[name].dtype:
            return "a tensor has the wrong shape or type"
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        return "it has values that are not finite"
    return None
