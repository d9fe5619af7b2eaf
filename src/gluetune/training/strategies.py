"""How a run gets from its first step to its last. Here in one place; `federated` has it go by rounds."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from gluetune.core.forward import Clock
from gluetune.core.interfaces import Findings, Part, Step
from gluetune.core.model import Model
from gluetune.errors import RunError
from gluetune.methods.registry import BUILT_IN
from gluetune.privacy.accounts import Account
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Record
from gluetune.tasks.task import Example
from gluetune.training.build import clocks, make_sampler, make_step
from gluetune.training.checkpoints import Tensors
from gluetune.training.loop import StepResult, fit
from gluetune.training.unsaved_state import StateWatch


class Stalled(RunError):
    """The course cannot go on for now, and has left the model as it was after the last step."""


class Strategy(ABC):
    @abstractmethod
    def advance(self, start: int) -> Generator[StepResult, None, None]:
        """Train from step `start`, yielding wherever the run could be checkpointed."""

    @abstractmethod
    def state(self, *, finished: bool) -> dict[str, Tensors]:
        """The sections of a checkpoint. A `finished` course needs only what `conclude` does."""

    @abstractmethod
    def restore(self, sections: Mapping[str, Tensors], *, finished: bool) -> None: ...

    def unsaved(self) -> list[str]:
        """Return the plug-ins that have state which `state` lacks, so that a checkpoint would be wrong."""
        return []

    @abstractmethod
    def conclude(self, record: Record, steps: int) -> None:
        """Write into `record` what the course knows of the `steps` that were made."""


@dataclass
class SingleProcess(Strategy):
    """One holder of rows takes every step, with one optimiser throughout."""

    model: Model
    recipe: Recipe
    examples: Sequence[Example]
    #: Is charged for each step, if the rows are private.
    account: Account | None = None
    _watch: StateWatch | None = field(init=False, default=None)

    @cached_property
    def step(self) -> Step:
        return make_step(self.model, self.recipe)

    def advance(self, start: int) -> Generator[StepResult, None, None]:
        (step_name,) = self.recipe.pieces["step"]
        pieces: dict[str, Step | Part] = {step_name: self.step, **self.model.parts}
        self._watch = StateWatch({name: piece for name, piece in pieces.items() if name not in BUILT_IN})
        yield from self.through(clocks(self.recipe, start))

    def unsaved(self) -> list[str]:
        return self._watch.changed() if self._watch else []

    def through(self, own_clocks: Iterable[Clock]) -> Iterator[StepResult]:
        feed = make_sampler(self.recipe, self.examples)
        for stepped in fit(self.model, feed, self.step, own_clocks, self.recipe.micro_batch_size):
            if self.account is None:
                yield stepped
            else:
                self.account.charge()
                yield StepResult(stepped.clock, None, self.recipe.batch_size)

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
