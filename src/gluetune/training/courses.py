"""How a run gets from its first step to its last. Here in one place; `federated` has it go by rounds."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from gluetune.core.axes import Findings, Step
from gluetune.core.model import Model
from gluetune.core.passes import Clock
from gluetune.errors import RunError
from gluetune.privacy.accounts import Account
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Record
from gluetune.tasks.task import Example
from gluetune.training.assembly import clocks, make_feed, make_step
from gluetune.training.checkpoints import Tensors
from gluetune.training.loop import Stepped, fit


class Stalled(RunError):
    """The course cannot go on for now, and has left the model as it was after the last step."""


class Course(ABC):
    @abstractmethod
    def advance(self, start: int) -> Generator[Stepped, None, None]:
        """Train from step `start`, yielding wherever the run could be checkpointed."""

    @abstractmethod
    def state(self, *, finished: bool) -> dict[str, Tensors]:
        """The sections of a checkpoint. A `finished` course needs only what `conclude` does."""

    @abstractmethod
    def restore(self, sections: Mapping[str, Tensors], *, finished: bool) -> None: ...

    @abstractmethod
    def conclude(self, record: Record, steps: int) -> None:
        """Write into `record` what the course knows of the `steps` that were made."""


@dataclass
class Central(Course):
    """One holder of rows takes every step, with one optimiser throughout."""

    model: Model
    recipe: Recipe
    examples: Sequence[Example]
    #: Is charged for each step, if the rows are private.
    account: Account | None = None

    @cached_property
    def step(self) -> Step:
        return make_step(self.model, self.recipe)

    def advance(self, start: int) -> Generator[Stepped, None, None]:
        yield from self.through(clocks(self.recipe, start))

    def through(self, own_clocks: Iterable[Clock]) -> Iterator[Stepped]:
        feed = make_feed(self.recipe, self.examples)
        for stepped in fit(self.model, feed, self.step, own_clocks, self.recipe.micro_batch_size):
            if self.account is None:
                yield stepped
            else:
                self.account.charge()
                yield Stepped(stepped.clock, None, self.recipe.batch_size)

    def state(self, *, finished: bool) -> dict[str, Tensors]:
        going_on = {} if finished else {"step": self.step.state(), "parts": self._parts_state()}
        return {"model": self.model.saved(), **going_on}

    @torch.no_grad()
    def restore(self, sections: Mapping[str, Tensors], *, finished: bool) -> None:
        self.model.restore(sections["model"])
        if not finished:
            self.step.restore(sections["step"])
            for name, tensor in self._parts_state().items():
                tensor.copy_(sections["parts"][name])

    def conclude(self, record: Record, steps: int) -> None:
        self.step.report(Findings(record.findings, record.warnings))
        if self.account:
            record.privacy = self.account.statement(steps)

    def _parts_state(self) -> Tensors:
        parts = self.model.parts.items()
        return {f"{name}.{key}": tensor for name, part in parts for key, tensor in part.state().items()}
