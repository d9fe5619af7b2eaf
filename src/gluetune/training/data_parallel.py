"""One run on several processes. The first does all that a lone process does; the others only share steps."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import safetensors.torch
import torch

from gluetune.core import distributed
from gluetune.core.forward import Clock
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Record
from gluetune.tasks.task import Example
from gluetune.training import saved
from gluetune.training.build import assemble, clocks, equip_for_training, place
from gluetune.training.checkpoints import as_tensor, flattened, from_tensor, sectioned
from gluetune.training.loop import StepResult
from gluetune.training.signals import deferred_stop
from gluetune.training.strategies import SingleProcess

_GO_ON = b"go on"


@dataclass
class DataParallel(SingleProcess):
    """Hands its state to the others first, so that they need neither its disk nor its measurements."""

    record: Record = field(kw_only=True)

    def advance(self, start: int) -> Generator[StepResult, None, None]:
        if start == self.recipe.steps:
            return
        order = {"record": as_tensor(self.record), "start": torch.tensor(start)}
        tensors = flattened(self.state(finished=False) | {"order": order})
        distributed.broadcast(
            safetensors.torch.save({name: own.contiguous() for name, own in tensors.items()})
        )
        try:
            yield from _shared(self.through(_announced(clocks(self.recipe, start))))
        except GeneratorExit:  # After any other exception the others are in mid-step, and cannot hear this.
            distributed.broadcast()
            raise
        distributed.broadcast()


def follow(examples: Sequence[Example], runtime: Runtime, device: torch.device) -> None:
    """Share the steps of the first process, until it has no more."""
    while message := distributed.broadcast():
        sections = sectioned(safetensors.torch.load(message))
        record = from_tensor(Record, sections["order"]["record"])
        recipe, (task, *further) = Recipe.model_validate(record.recipe), (own.task for own in record.learned)
        model = assemble(recipe, task, saved.pretrained_of(record, runtime), further)
        model.restore(sections["model"])
        course = SingleProcess(equip_for_training(place(model, device), recipe), recipe, examples)
        course.restore(sections, finished=False)
        own_clocks = clocks(recipe, int(sections["order"]["start"]))
        heard = (next(own_clocks) for _ in iter(distributed.broadcast, b""))
        with deferred_stop(), closing(_shared(course.through(heard))) as steps:
            for _ in steps:
                pass


def own_device(asked: str | None) -> str | None:
    """Each process of a machine takes the next of its CUDA devices."""
    if asked not in (None, "auto", "cuda") or not torch.cuda.is_available():
        return asked
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _announced(own_clocks: Iterable[Clock]) -> Iterator[Clock]:
    for clock in own_clocks:
        distributed.broadcast(_GO_ON)
        yield clock


def _shared(steps: Iterator[StepResult]) -> Generator[StepResult, None, None]:
    """Only the steps are shared. Between them, the first process scores and saves alone."""
    while True:
        with distributed.collective():
            stepped = next(steps, None)
        if stepped is None:
            return
        yield stepped
