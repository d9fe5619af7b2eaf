"""Announcing the stages that are missing, and training each as an ordinary run."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gluetune.analysis.formats import duration
from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import GluetuneError, Interrupted, UsageError
from gluetune.messages import log
from gluetune.pipeline.destination import Destination, start
from gluetune.pipeline.splits import TaskSplits, joined
from gluetune.pipeline.stages import stage_cache
from gluetune.pipeline.timing import tokens_predicted
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.training.build import assemble, equip_for_training, place
from gluetune.training.checkpoints import read_checkpoint
from gluetune.training.pacing import measure_pace

# Timing takes a few steps itself, so a stage of hardly more is not worth it.
_FEWEST_STEPS_TIMED = 20
_TIMING_SHARE_OF = 20.0
_SHARE_OF_TIME_LIMIT = 0.5
#: By an error's code, where the options that it names do not reach a stage.
_REMEDIES = {
    "non_finite": " A stage's rate is the method's source_lr.",
    "bad_words": " prompted.words is for the run's own task, so rename this source's labels or leave it out.",
}


@dataclass
class StagePlan:
    title: str
    folder: RunFolder
    args: TrainArguments
    recipe: Recipe
    tasks: Sequence[TaskSplits]
    after: Sequence["StagePlan | RunFolder"]


def announce(
    stages: Sequence[StagePlan], pretrained: Pretrained, device: torch.device, time_limit: float | None
) -> None:
    seconds = [_seconds(stage, pretrained, device) for stage in stages]
    total = f"about {duration(sum(seconds))}" if any(seconds) else "a few steps"
    log.info(
        "The plan, before the run itself: %s stage(s), %s, kept in %s.",
        len(stages),
        total,
        stage_cache.shelf(),
    )
    for number, (stage, own) in enumerate(zip(stages, seconds, strict=True), 1):
        rows = sum(len(task.training) for task in stage.tasks)
        estimate = f", about {duration(own)}" if own else ""
        log.info(f"  {number}. {stage.title}: {stage.recipe.steps:,} steps on {rows:,} rows{estimate}")
    if time_limit and sum(seconds) > _SHARE_OF_TIME_LIMIT * time_limit:
        raise UsageError(
            "no_time",
            f"The earlier stages need {total}, which is over half of --time-limit. Raise it, or shorten them "
            "with the method's source_steps.",
        )


def _seconds(stage: StagePlan, pretrained: Pretrained, device: torch.device) -> float:
    recipe, (first, *further) = stage.recipe, (own.task for own in stage.tasks)
    if recipe.steps < _FEWEST_STEPS_TIMED:
        return 0.0
    with _within(stage):
        model = equip_for_training(place(assemble(recipe, first, pretrained, further), device), recipe)
        pace = measure_pace(model, recipe, joined(stage.tasks).examples, _TIMING_SHARE_OF)
    predicted = tokens_predicted(model, recipe, stage.tasks)
    seconds = recipe.steps * pace.seconds_per_step + predicted * pace.seconds_per_token_predicted
    return seconds * (1 - _steps_done(stage.folder) / recipe.steps)


def _steps_done(folder: RunFolder) -> int:
    try:
        return read_checkpoint(folder.checkpoint)[0].step
    except UsageError:
        return 0


def train_once(stage: StagePlan) -> None:
    """Start or resume the stage, unless another process finishes it while this one waits."""
    with stage_cache.locked(stage.folder):
        if stage_cache.is_finished(stage.folder):
            return
        if not _can_go_on(stage):
            stage.folder.discard()
        with _within(stage):
            start(stage.args, stage.tasks, Destination(stage.folder.path, resume=True), time.monotonic())


@contextmanager
def _within(stage: StagePlan) -> Iterator[None]:
    """Name the stage in whatever ends it, since the user asked for another run."""
    try:
        yield
    except Interrupted as stop:
        message = f"Stopped in the stage {stage.title}. Repeat the command, and it goes on from there."
        raise Interrupted(message, stop.signal_number) from None
    except GluetuneError as error:
        remedy = _REMEDIES.get(error.code, "")
        raise type(error)(error.code, f"In the stage {stage.title}: {error.message}{remedy}") from error


def _can_go_on(stage: StagePlan) -> bool:
    """The key vouches that it is the same stage, even if it was asked for in other words."""
    try:
        record = stage.folder.read()
    except UsageError:
        return False
    if record.status == "finished" or not _steps_done(stage.folder):
        return False
    record.request = stage.args.identity()
    stage.folder.write(record)
    return True
