"""What surrounds the loop: the log, selection, checkpoints and stopping."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import torch

from gluetune.core.axes import Step
from gluetune.core.model import Model
from gluetune.core.passes import Clock
from gluetune.errors import Interrupted, RunError
from gluetune.messages import log
from gluetune.progress import progress
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder, damaged
from gluetune.tasks.task import Example
from gluetune.training.assembly import make_feed, make_step
from gluetune.training.checkpoints import Position, Tensors, read_checkpoint, write_checkpoint
from gluetune.training.loop import Stepped, fit
from gluetune.training.signals import deferred_stop

_SECONDS_BETWEEN_CHECKPOINTS = 180
_FEWEST_SELECTIONS, _MOST_SELECTIONS = 4, 10
_LOSS_SMOOTHING = 0.1


def selection_steps(recipe: Recipe, rows: int) -> set[int]:
    """After each epoch, but at least four and at most ten times."""
    if recipe.select_on == "none":
        return set()
    epochs = round(recipe.steps / math.ceil(rows / recipe.batch_size))
    times = min(max(epochs, _FEWEST_SELECTIONS), _MOST_SELECTIONS)
    return {math.ceil(recipe.steps * turn / times) for turn in range(1, times + 1)}


@dataclass
class Trainer:
    model: Model
    recipe: Recipe
    examples: Sequence[Example]
    folder: RunFolder
    #: Scores the model on the rows that choose a checkpoint. Higher is better.
    judge: Callable[[], float]
    #: When the command began, by `time.monotonic`.
    started: float
    checkpoint_every: int | None = None
    #: How long after `started` to stop, even if steps remain.
    most_seconds: float = math.inf
    position: Position = field(default_factory=Position)
    resumed_from_step: int = 0
    _best: Tensors = field(default_factory=dict)
    _step: Step = field(init=False)

    def run(self) -> None:
        """Train from the folder's checkpoint if it has one, and leave the selected weights in the model."""
        step = self._step = make_step(self.model, self.recipe)
        if self.folder.checkpoint.exists():
            self._resume(step)
        with self.folder.log.open("ab") as log_file:
            log_file.truncate(self.position.log_bytes)
            self._train(step, log_file)
        if not all(tensor.isfinite().all() for tensor in self.model.trained().values()):
            raise self._diverged("The weights stopped being finite")
        if self._best:
            self.model.restore(self._best)

    def _train(self, step: Step, log_file: BinaryIO) -> None:
        recipe, position = self.recipe, self.position
        feed = make_feed(recipe, self.examples)
        clocks = (Clock(index, recipe.steps) for index in range(position.step, recipe.steps))
        selections = selection_steps(recipe, len(self.examples))
        saved_at = resumed_at = time.monotonic()
        mean_loss = None
        with deferred_stop() as stop, progress("Training", recipe.steps, position.step) as show:
            for stepped in fit(self.model, feed, step, clocks, recipe.micro_batch_size):
                self._count(stepped, time.monotonic() - resumed_at)
                out_of_time = time.monotonic() - self.started > self.most_seconds
                entry = {
                    "step": position.step,
                    "loss": stepped.loss,
                    "seconds": round(position.train_seconds, 3),
                }
                if position.step in selections or (selections and out_of_time):
                    entry |= self._select()
                position.log_bytes += log_file.write(json.dumps(entry).encode() + b"\n")
                log_file.flush()
                mean_loss = stepped.loss if mean_loss is None else mean_loss
                mean_loss += _LOSS_SMOOTHING * (stepped.loss - mean_loss)
                show(
                    position.step,
                    f"loss {mean_loss:.4f}  {position.rows / position.train_seconds:,.1f} rows/s",
                )
                if out_of_time or position.step == recipe.steps:
                    return  # The caller saves, once the selected weights are in place.
                if stop or self._checkpoint_is_due(saved_at):
                    self.save()
                    saved_at = time.monotonic()
                if stop:
                    where = f"--out {self.folder.path} --resume, and no --overwrite"
                    raise Interrupted(
                        f"Stopped at step {position.step}. To go on, repeat with {where}.", stop[0]
                    )
                resumed_at = time.monotonic()

    def _count(self, stepped: Stepped, seconds: float) -> None:
        position = self.position
        position.step = stepped.clock.step + 1
        if not math.isfinite(stepped.loss):
            raise self._diverged(f"The loss became {stepped.loss}")
        position.rows += len(stepped.rows)
        position.train_seconds += seconds
        position.cut.update(row.example.id for row in stepped.rows if row.cut)

    def _diverged(self, what: str) -> RunError:
        remedy = f"Try an --lr below {self.recipe.lr:g}."
        return RunError(
            "non_finite", f"{what} at step {self.position.step}, so no score is recorded. {remedy}"
        )

    def _select(self) -> dict[str, float]:
        score, position = self.judge(), self.position
        if not math.isfinite(score):
            return {}
        if position.best_score is None or score >= position.best_score:
            position.best_score, position.best_step = score, position.step
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.saved().items()}
        return {"selection_score": score}

    def _checkpoint_is_due(self, saved_at: float) -> bool:
        if self.checkpoint_every:
            return self.position.step % self.checkpoint_every == 0
        return time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def _parts_state(self) -> Tensors:
        parts = self.model.parts.items()
        return {f"{name}.{key}": tensor for name, part in parts for key, tensor in part.state().items()}

    def save(self) -> None:
        self.position.seconds = time.monotonic() - self.started
        sections = {"model": self.model.saved()}
        if self.position.step < self.recipe.steps:
            sections |= {"step": self._step.state(), "parts": self._parts_state(), "best": self._best}
        write_checkpoint(self.folder.checkpoint, self.position, sections)

    @torch.no_grad()
    def _resume(self, step: Step) -> None:
        self.position, sections = read_checkpoint(self.folder.checkpoint)
        try:
            self.model.restore(sections["model"])
            if self.position.step < self.recipe.steps:
                step.restore(sections.get("step", {}))
                for name, tensor in self._parts_state().items():
                    tensor.copy_(sections["parts"][name])
        except (KeyError, ValueError) as error:
            raise damaged(self.folder.checkpoint, f"it does not fit the model ({error})") from error
        self._best = {name: tensor.clone() for name, tensor in sections.get("best", {}).items()}
        self.resumed_from_step = self.position.step
        self.started -= self.position.seconds
        log.info("Resuming from step %s.", f"{self.position.step:,}")
