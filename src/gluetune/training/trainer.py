"""What surrounds the loop: the log, selection, checkpoints and stopping."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import BinaryIO

from gluetune.core.model import Model
from gluetune.errors import Interrupted, RunError
from gluetune.messages import log
from gluetune.progress import progress
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Json
from gluetune.training.checkpoints import Tensors, TrainerState, read_checkpoint, write_checkpoint
from gluetune.training.loop import StepResult
from gluetune.training.signals import deferred_stop
from gluetune.training.strategies import Stalled, Strategy

_SECONDS_BETWEEN_CHECKPOINTS = 180
_FEWEST_SELECTIONS, _MOST_SELECTIONS = 4, 10
_LOSS_SMOOTHING = 0.1


def selection_steps(recipe: Recipe) -> set[int]:
    """After each epoch, but at least four and at most ten times."""
    if recipe.select_on == "none":
        return set()
    epochs = round(recipe.steps / recipe.steps_per_epoch)
    times = min(max(epochs, _FEWEST_SELECTIONS), _MOST_SELECTIONS)
    return {math.ceil(recipe.steps * turn / times) for turn in range(1, times + 1)}


@dataclass
class Trainer:
    model: Model
    recipe: Recipe
    course: Strategy
    folder: RunFolder
    #: Scores the model on the rows that choose a checkpoint. Higher is better.
    judge: Callable[[], float]
    #: When the command began, by `time.monotonic`.
    started: float
    checkpoint_every: int | None = None
    #: How long after `started` to stop, even if steps remain.
    most_seconds: float = math.inf
    position: TrainerState = field(default_factory=TrainerState)
    resumed_from_step: int = 0
    _best: Tensors = field(default_factory=dict)
    _mean_loss: float | None = None
    _is_unsaved: bool = False

    def run(self) -> None:
        """Train from the folder's checkpoint if it has one, and leave the selected weights in the model."""
        if self.folder.checkpoint.exists():
            self._resume()
        with self.folder.log.open("ab") as log_file:
            log_file.truncate(self.position.log_bytes)
            try:
                self._train(log_file)
            except Stalled:
                self.save()
                raise
        # A sum is not finite if any value is not, and unlike `isfinite` it makes no copy of an embedding.
        if not all(tensor.sum().isfinite() for tensor in self.model.trained().values()):
            raise self._diverged("The weights stopped being finite")
        if self._best:
            self.model.restore(self._best)

    def _train(self, log_file: BinaryIO) -> None:
        recipe, position = self.recipe, self.position
        selections = selection_steps(recipe)
        saved_at = resumed_at = time.monotonic()
        with (
            deferred_stop() as stop,
            progress("Training", recipe.steps, position.step) as show,
            closing(self.course.advance(position.step)) as advances,
        ):
            for stepped in advances:
                passed = range(position.step + 1, stepped.clock.step + 2)  # A round is several steps.
                entry = self._count(stepped, time.monotonic() - resumed_at)
                out_of_time = time.monotonic() - self.started > self.most_seconds
                if selections.intersection(passed) or (selections and out_of_time):
                    entry |= self._select()
                position.log_bytes += log_file.write(json.dumps(entry).encode() + b"\n")
                log_file.flush()
                show(position.step, self._status(stepped.loss))
                if out_of_time or position.step == recipe.steps:
                    return  # The caller saves, once the selected weights are in place.
                if stop or self._checkpoint_is_due(passed, saved_at):
                    self.save()
                    saved_at = time.monotonic()
                if stop:
                    where = f"--out {self.folder.destination} --resume, and no --overwrite"
                    raise Interrupted(
                        f"Stopped at step {position.step}. To go on, repeat with {where}.", stop[0]
                    )
                resumed_at = time.monotonic()

    def _count(self, stepped: StepResult, seconds: float) -> Json:
        """Returns the step's line in the log."""
        position = self.position
        position.step = stepped.clock.step + 1
        position.rows += stepped.rows
        position.train_seconds += seconds
        position.cut.update(stepped.cut)
        entry: Json = {"step": position.step}
        if stepped.loss is None:  # Even the time of a private step would tell of its rows.
            return entry
        if not math.isfinite(stepped.loss):
            raise self._diverged(f"The loss became {stepped.loss}")
        for part in self.model.parts.values():
            entry |= part.log_metrics()
        return entry | {"loss": stepped.loss, "seconds": round(position.train_seconds, 3)}

    def _status(self, loss: float | None) -> str:
        pace = f"{self.position.rows / self.position.train_seconds:,.1f} rows/s"
        if loss is None:
            return pace
        earlier = loss if self._mean_loss is None else self._mean_loss
        self._mean_loss = earlier + _LOSS_SMOOTHING * (loss - earlier)
        return f"loss {self._mean_loss:.4f}  {pace}"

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

    def _checkpoint_is_due(self, passed: range, saved_at: float) -> bool:
        if self.checkpoint_every:
            return any(step % self.checkpoint_every == 0 for step in passed)
        return time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def save(self) -> None:
        self.position.seconds = time.monotonic() - self.started
        finished = self.position.step == self.recipe.steps
        if not finished and (unsaved := self.course.unsaved()):
            # Without a checkpoint, --resume starts at the first step and ends at the same weights.
            if not self._is_unsaved:
                log.warning(
                    f"{' and '.join(unsaved)} keeps state that it does not save, so this run writes no "
                    "checkpoints, and --resume will start it again. Define state() in the plug-in to save it."
                )
            self._is_unsaved = True
            return
        sections = self.course.state(finished=finished) | {"best": {} if finished else self._best}
        write_checkpoint(self.folder.checkpoint, self.position, sections)

    def _resume(self) -> None:
        self.position, sections = read_checkpoint(self.folder.checkpoint)
        try:
            self.course.restore(sections, finished=self.position.step == self.recipe.steps)
        except (KeyError, ValueError) as error:
            raise damaged(self.folder.checkpoint, f"it does not fit the model ({error})") from error
        self._best = {name: tensor.clone() for name, tensor in sections["best"].items()}
        self.resumed_from_step = self.position.step
        self.started -= self.position.seconds
        log.info("Resuming from step %s.", f"{self.position.step:,}")
