"""The trainer, which wraps the loop with logging, model selection, checkpoints and stopping."""

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import BinaryIO

import torch
from torch import Tensor

from gluetune.core.model import Model
from gluetune.errors import Interrupted, RunError
from gluetune.messages import log
from gluetune.progress import progress
from gluetune.recipes.recipe import Recipe
from gluetune.runs import disclosure
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Json
from gluetune.training.checkpoints import Tensors, read_checkpoint, write_checkpoint
from gluetune.training.loop import StepResult
from gluetune.training.state import TrainerState
from gluetune.training.strategies import Stalled, Strategy

_SECONDS_BETWEEN_CHECKPOINTS = 180
_FEWEST_SELECTIONS, _MOST_SELECTIONS = 4, 10
_LOSS_SMOOTHING = 0.1
# Reading a loss makes the host wait for a GPU, so the log is written for several steps at a time.
_SECONDS_BETWEEN_LOG_WRITES = 0.5


def selection_steps(recipe: Recipe) -> set[int]:
    """Return the steps after which to validate for model selection: by default, 4 to 10 of them."""
    if recipe.select_on == "none":
        return set()
    if recipe.select_every:
        return recipe.steps_at(recipe.select_every)
    epochs = round(recipe.steps / recipe.steps_per_epoch)
    times = min(max(epochs, _FEWEST_SELECTIONS), _MOST_SELECTIONS)
    return {math.ceil(recipe.steps * turn / times) for turn in range(1, times + 1)}


@dataclass
class Trainer:
    """Runs a strategy to its last step, and keeps the log, the checkpoint and the best weights."""

    model: Model
    recipe: Recipe
    strategy: Strategy
    folder: RunFolder
    #: Scores the model on the rows that choose a checkpoint. Higher is better.
    validate: Callable[[], float]
    #: When the command began, by `time.monotonic`.
    started: float
    checkpoint_every: int | None = None
    #: How long after `started` to stop, even if steps remain.
    most_seconds: float = math.inf
    #: The steps after which `evaluate` adds its values to the log. It must leave the model as it was.
    evaluations: Set[int] = frozenset()
    evaluate: Callable[[], Json] = dict
    #: Each is called with every line of the log, once that is on disk.
    listeners: Sequence[Callable[[Json], object]] = ()
    state: TrainerState = field(default_factory=TrainerState)
    resumed_from_step: int = 0
    _best: Tensors = field(default_factory=dict)
    #: The lines of the log that are not yet written, whose losses may still be on the device.
    _unwritten: list[Json] = field(default_factory=list)
    #: The lines that are written, and that the listeners have yet to get.
    _unannounced: list[str] = field(default_factory=list)
    _mean_loss: float | None = None
    _has_warned_of_unsaved_state: bool = False

    @property
    def _is_finished(self) -> bool:
        return self.state.step == self.recipe.steps or self.state.stopped_early

    def run(self) -> None:
        """Train from the folder's checkpoint if it has one, and leave the selected weights in the model."""
        if self.folder.checkpoint.exists():
            self._resume()
        with self.folder.log.open("ab") as log_file:
            log_file.truncate(self.state.log_bytes)
            try:
                if not self.state.stopped_early:
                    self._train(log_file)
            except Stalled:
                self._write_log(log_file)
                self.save()
                raise
        # A sum is not finite if any value is not, and unlike `isfinite` it makes no copy of an embedding.
        trained = self.model.trained().values()
        if not all(tensor.detach().sum(dtype=torch.float32).isfinite() for tensor in trained):
            raise self._diverged("The weights stopped being finite", self.state.step)
        if self._best:
            self.model.restore(self._best)
        self._announce()

    def _train(self, log_file: BinaryIO) -> None:
        recipe, state = self.recipe, self.state
        selections = selection_steps(recipe)
        saved_at = logged_at = resumed_at = time.monotonic()
        with (
            deferred_stop() as stop,
            progress("Training", recipe.steps, state.step, self.started + self.most_seconds) as show,
            closing(self.strategy.advance(state.step)) as advances,
        ):
            for result in advances:
                passed = range(state.step + 1, result.clock.step + 2)  # A round is several steps.
                self._record_step(result, time.monotonic() - resumed_at)
                out_of_time = time.monotonic() - self.started > self.most_seconds
                selects = selections.intersection(passed) or (selections and out_of_time)
                saves = bool(stop) or self._checkpoint_is_due(passed, saved_at)
                evaluates = not self.evaluations.isdisjoint(passed)
                must_write = selects or evaluates or saves or out_of_time or self._is_finished
                if must_write or time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_WRITES:
                    self._write_log(log_file, select=bool(selects), evaluate=evaluates)
                    show(state.step, self._status())
                    logged_at = time.monotonic()
                if out_of_time or self._is_finished:
                    return  # The caller saves, once the selected weights are in place.
                self._announce()
                if saves:
                    self.save()
                    saved_at = time.monotonic()
                if saves and stop:
                    remedy = f"To go on, repeat with {self.folder.resume_flags}."
                    raise Interrupted(f"Stopped at step {state.step}. {remedy}", stop[0])
                resumed_at = time.monotonic()

    def _record_step(self, result: StepResult, seconds: float) -> None:
        """Add a step to the trainer's state, and queue its line for the log."""
        state = self.state
        state.step = result.clock.step + 1
        state.rows += result.rows
        state.train_seconds += seconds
        state.cut.update(result.cut)
        line: Json = {"step": state.step}
        if not self.recipe.privacy and result.loss is not None:
            own = {"epoch": round(state.step / self.recipe.steps_per_epoch, 4), "loss": result.loss}
            own |= {"seconds": round(state.train_seconds, 3)}
            for values in (result.metrics, *(part.log_metrics() for part in self.model.parts.values()), own):
                line |= {key: value for key, value in values.items() if key != "step"}
        self._unwritten.append(line)

    def _write_log(self, log_file: BinaryIO, *, select: bool = False, evaluate: bool = False) -> None:
        """Read the queued steps' values and write their lines. The last may get the scores of the model."""
        lines, self._unwritten, began = self._unwritten, [], time.monotonic()
        for queued in lines:
            line: Json = {
                key: float(value) if isinstance(value, Tensor) else value for key, value in queued.items()
            }
            if (loss := line.get("loss")) is not None:
                earlier = loss if self._mean_loss is None else self._mean_loss
                self._mean_loss = earlier + _LOSS_SMOOTHING * (loss - earlier)
                if not math.isfinite(loss):
                    raise self._diverged(f"The loss became {loss}", line["step"])
            if queued is lines[-1]:
                self.state.train_seconds += time.monotonic() - began  # The device was still training.
                line |= self.evaluate() if evaluate else {}
                line |= self._select() if select else {}
            line = disclosure.public_log_line(line) if self.recipe.privacy else line
            # JSON cannot spell a number that is not finite.
            text = json.dumps({key: value for key, value in line.items() if _is_finite(value)})
            self.state.log_bytes += log_file.write(text.encode() + b"\n")
            self._unannounced.append(text)
        log_file.flush()

    def _announce(self) -> None:
        """Give the listeners the new lines. If one of them fails, the training so far is saved."""
        lines, self._unannounced = self._unannounced, []
        try:
            for line, listener in product(lines, self.listeners):
                listener(json.loads(line))
        except Exception:
            self.save()
            raise

    def _status(self) -> str:
        pace = f"{self.state.rows / self.state.train_seconds:,.1f} rows/s"
        return pace if self._mean_loss is None else f"loss {self._mean_loss:.4f}  {pace}"

    def _diverged(self, what: str, step: int) -> RunError:
        remedy = f"Try an --lr below {self.recipe.lr:g}."
        return RunError("non_finite", f"{what} at step {step}, so no score is recorded. {remedy}")

    def _select(self) -> dict[str, float]:
        """Validate the model, keep its weights if they are the best so far, and return the score to log."""
        score, state = self.validate(), self.state
        if math.isfinite(score) and (state.best_score is None or score >= state.best_score):
            state.selections_without_gain = (
                state.selections_without_gain + 1 if score == state.best_score else 0
            )
            state.best_score, state.best_step = score, state.step
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.saved().items()}
        elif state.best_score is not None:  # Until a score is defined, there is nothing to gain on.
            state.selections_without_gain += 1
        if state.selections_without_gain == self.recipe.early_stopping and not self._is_finished:
            state.stopped_early = True
            kept = f"Step {state.best_step:,} is kept."
            log.info(f"Stopping at step {state.step:,}, as the held-out score has stalled. {kept}")
        return {"selection_score": score}

    def _checkpoint_is_due(self, passed: range, saved_at: float) -> bool:
        if self.checkpoint_every:
            return any(step % self.checkpoint_every == 0 for step in passed)
        return time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def save(self) -> None:
        """Write a checkpoint, unless a plug-in has state that the checkpoint would lose."""
        self.state.seconds = time.monotonic() - self.started
        finished = self._is_finished
        if not finished and (unsaved := self.strategy.unsaved()):
            # Without a checkpoint, --resume starts at the first step and ends at the same weights.
            if not self._has_warned_of_unsaved_state:
                log.warning(
                    f"{' and '.join(unsaved)}, so this run writes no checkpoints, and --resume will start it "
                    "again. Define state() in the plug-in to save it."
                )
            self._has_warned_of_unsaved_state = True
            return
        sections = self.strategy.state(finished=finished) | {"best": {} if finished else self._best}
        write_checkpoint(self.folder.checkpoint, self.state, sections)

    def _resume(self) -> None:
        self.state, sections = read_checkpoint(self.folder.checkpoint)
        try:
            self.strategy.restore(sections, finished=self._is_finished)
        except (KeyError, ValueError) as error:
            raise damaged(self.folder.checkpoint, f"it does not fit the model ({error})") from error
        self._best = {name: tensor.clone() for name, tensor in sections["best"].items()}
        self.resumed_from_step = self.state.step
        self.started -= self.state.seconds
        log.info("Resuming from step %s.", f"{self.state.step:,}")


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Make Ctrl-C and SIGTERM wait for the end of the step. A second signal acts at once.

    Yields a list, which receives the number of the first signal.
    """
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in stops}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        log.info("Stopping after this step, to save a checkpoint.")

    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
