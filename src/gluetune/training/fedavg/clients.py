"""A client's side of a round. A simulated client and a real site both run this."""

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
    tensors: Tensors
    #: The mean over the round's steps, unless it is private.
    loss: float | None
    #: The client's size, where the server may not know it yet, as for a site that joined late.
    rows: int | None = None


@dataclass(frozen=True)
class Member:
    #: The client's place in the federation, which with the run's seed draws its order and dropout.
    number: int
    examples: Sequence[Example]
    account: Account | None = None

    def train(self, model: Model, recipe: Recipe, round: int, state: Tensors) -> Upload:
        """Take the round's steps from the server's `state`, with a fresh optimiser."""
        load(model, state)
        own = {
            "seed": derive(recipe.seed, "client", self.number),
            "batch_size": min(recipe.batch_size, len(self.examples)),
            "privacy": self.account and self.account.budget,
        }
        course = SingleProcess(model, recipe.model_copy(update=own), self.examples, self.account)
        steps = course.through(clocks(recipe, round * recipe.local_steps, (round + 1) * recipe.local_steps))
        losses = [stepped.loss for stepped in steps if stepped.loss is not None]
        return Upload(
            snapshot(model, uploaded_names(model, recipe, round)), fmean(losses) if losses else None
        )


def uploaded_names(model: Model, recipe: Recipe, round: int) -> list[str]:
    """Of every tensor that trains in any step of the round."""
    trained, names = model.trained(), set()
    for clock in clocks(recipe, round * recipe.local_steps, (round + 1) * recipe.local_steps):
        with model.at(clock):
            names |= {name for name, parameter in trained.items() if parameter.requires_grad}
    return sorted(names)


def snapshot(model: Model, names: Sequence[str] | None = None) -> Tensors:
    """Copies of the trained tensors, on the host."""
    trained = model.trained()
    return {
        name: trained[name].detach().to("cpu", copy=True) for name in (trained if names is None else names)
    }


@torch.no_grad()
def load(model: Model, state: Tensors) -> None:
    for name, parameter in model.trained().items():
        parameter.copy_(state[name])


def fault_in(tensors: Tensors, expected: Tensors) -> str | None:
    """Why `tensors`, which another party sent, cannot stand for `expected`."""
    if tensors.keys() != expected.keys():
        return "it has other tensors than the round trains"
    if any(
        (own.shape, own.dtype) != (expected[name].shape, expected[name].dtype)
        for name, own in tensors.items()
    ):
        return "a tensor has the wrong shape or type"
    return (
        None if all(own.isfinite().all() for own in tensors.values()) else "it has values that are not finite"
    )
