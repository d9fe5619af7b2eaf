"""One pretraining, from top to bottom. It takes its steps in the same loop and trainer as any other run."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.forward import Clock
from gluetune.core.model import Model
from gluetune.data.corpus.corpus import Passages
from gluetune.data.corpus.spool import Entry
from gluetune.errors import RunError, UsageError
from gluetune.messages import Notice, log
from gluetune.methods.pretraining import TOKENS
from gluetune.methods.pretraining.objectives import Objective
from gluetune.pipeline.pretraining import saving
from gluetune.pipeline.pretraining.held_out import held_out_batches, measure_terms, objective_of
from gluetune.pipeline.pretraining.job import PretrainingJob
from gluetune.pipeline.pretraining.start import TEXT, make_recipe, new_network
from gluetune.pipeline.run import explaining_lack_of_memory
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Cost, Record
from gluetune.tasks.task import Example
from gluetune.training import memory
from gluetune.training.build import add_training_parts, build_model
from gluetune.training.data_parallel import DataParallel
from gluetune.training.pieces import pieces
from gluetune.training.strategies import SingleProcess
from gluetune.training.trainer import Trainer

Batches = Sequence[Sequence[Example]]

#: Of a time limit, the most that one measurement of the held-out loss takes, and what is kept for saving.
_MEASURING_SHARE, _SAVING_SHARE = 0.05, 0.02
#: A step costs about this many forward passes over its batch.
_STEP_COST = 4
_FEWEST_STEPS_IN_TIME = 3
_TIMED_ROWS = 32
#: 24hBERT gives a run up after three of its 24 hours.
_GIVE_UP_AT = 1 / 8


def run_pretraining(job: PretrainingJob, checkpoint: Pretrained | None) -> int:
    """Pretrain `checkpoint`, or else a new network, and save it. Returns the step that it resumed from."""
    args, record, is_new = job.args, job.record, not job.record.recipe
    device = devices.find_device(args.shared.device)
    devices.reset_peak_memory(device)
    pretrained = checkpoint or new_network(job)
    if record.backbone and record.backbone.revision != pretrained.revision:
        raise UsageError(
            "changed_model",
            f"{args.model} has changed since {job.out.path} was started from it. Restore it, or "
            "use --overwrite.",
        )

    # 1. Cut the texts to the model's length, and fill in the defaults. A resumed run keeps its recipe.
    recipe = make_recipe(args, pretrained, device, len(job.corpus)) if is_new else _stored_recipe(job)
    objective = _objective(recipe, pretrained)

    def cut(texts: Iterable[Entry]) -> closing[Passages]:
        return closing(Passages(texts, objective.room, objective.count_tokens))

    held_texts = (Entry(text, number) for number, text in enumerate(job.corpus.held_out))
    with cut(job.corpus) as passages, cut(held_texts) as held_out, explaining_lack_of_memory():
        if is_new:
            recipe = make_recipe(args, pretrained, device, len(passages))
            record.text.passages = len(passages)
        batches = held_out_batches(held_out, recipe.batch_size)

        # 2. Build the model, measure it on the held-out text, and note the texts that it will have seen.
        model = _build(recipe, pretrained, device, passages)
        if is_new:
            _warn(job, objective_of(model).notices(passages))
            saving.begin(job, recipe, pretrained, device)
            _measure_start(job, model, recipe, batches, passages)
            job.work.write(record)
        batches = batches[: record.held_out_batches]

        # 3. Take the optimiser steps.
        trainer = _trainer(job, model, recipe, pretrained, passages, batches)
        if recipe.steps:
            trainer.run()
            trainer.save()  # Measuring and saving can fail, and that must not lose the training.

        # 4. Measure again, and save the model.
        record.terms = measure_terms(model, recipe, batches)[0] if recipe.steps else record.initial_terms
        _conclude(job, trainer, len(passages))
        saving.finish(job, model, pretrained)
    return trainer.resumed_from_step


def _stored_recipe(job: PretrainingJob) -> Recipe:
    """Return the recipe that the run was started with. Only the options that save memory may change."""
    changes = job.args.shared.model_dump(
        include={"micro_batch_size", "recompute", "compile"}, exclude_unset=True
    )
    return Recipe.model_validate(job.record.recipe).replace(**changes)


def _objective(recipe: Recipe, pretrained: Pretrained) -> Objective:
    """Return the recipe's objective without a model, to say how many tokens a text has and may have."""
    ((spec, options),) = pieces(recipe, "readout")
    objective: Objective = spec.make(options, TEXT, pretrained, recipe.max_length)
    if objective.room < 2:
        raise UsageError("no_room", f"--max-length {recipe.max_length} leaves no room for text. Raise it.")
    if objective.compares_rows and 1 in (recipe.batch_size, recipe.micro_batch_size):
        raise UsageError(
            "bad_option",
            f"{spec.name} compares the texts of a forward pass, so a batch size of 1 is too low.",
        )
    return objective


def _build(recipe: Recipe, pretrained: Pretrained, device: torch.device, passages: Passages) -> Model:
    available = memory.DeviceMemory.on(device)
    memory.check_loads(pretrained, recipe, device, trains=True)

    def check(model: Model) -> None:
        objective_of(model).check(model)
        memory.check_fits(model, recipe, passages, available)

    model = build_model(recipe, [TEXT], pretrained, device, initialize=check)
    return add_training_parts(model, recipe)


def _measure_start(
    job: PretrainingJob, model: Model, recipe: Recipe, batches: Batches, passages: Passages
) -> None:
    """Record the initial loss and, under a time limit, the seconds that are left for the steps."""
    record, limit, began = job.record, job.time_limit, time.monotonic()
    most_seconds = _MEASURING_SHARE * limit.seconds if limit else math.inf
    record.initial_terms, record.held_out_batches = measure_terms(model, recipe, batches, most_seconds)
    if not (limit and recipe.steps):
        return
    measuring = time.monotonic() - began
    sample = passages[:: max(1, len(passages) // _TIMED_ROWS)][: min(_TIMED_ROWS, recipe.batch_size)]
    measure_terms(model, recipe, [sample])
    per_row = (time.monotonic() - began - measuring) / len(sample)
    step = _STEP_COST * per_row * min(recipe.batch_size, len(passages))
    record.budget = (1 - _SAVING_SHARE) * limit.seconds - limit.elapsed - measuring - step
    if record.budget < _FEWEST_STEPS_IN_TIME * step:
        raise UsageError(
            "no_time",
            f"Starting took {limit.elapsed:.0f}s and a step takes about {step:.2g}s on this machine, so "
            f"--time-limit {limit.seconds:g}s leaves no time to train. Give more, or a lower --batch-size.",
        )


@dataclass
class _Timer:
    """Tells each step how much of the time is spent, and gives up a run whose loss is still too high."""

    job: PretrainingJob
    trainer: Trainer
    batches: Batches
    _has_judged: bool = False

    def __call__(self, clock: Clock) -> Clock:
        budget, bound = self.job.record.budget, self.job.args.give_up_above
        # Whichever runs out first, the steps or the time, the rate has fallen to zero by then.
        spent = max(
            clock.step / clock.total, (time.monotonic() - self.trainer.started) / (budget or math.inf)
        )
        if bound and spent >= _GIVE_UP_AT and not self._has_judged:
            self._has_judged = True
            loss = measure_terms(self.trainer.model, self.trainer.recipe, self.batches)[0][TOKENS]
            if not loss <= bound:
                raise RunError(
                    "gave_up",
                    f"The held-out loss is {loss:.2f} at step {clock.step:,}, above --give-up-above "
                    f"{bound:g}. Try another --lr or --batch-size.",
                )
        return clock._replace(spent=min(spent, 1.0)) if budget else clock


def _trainer(
    job: PretrainingJob,
    model: Model,
    recipe: Recipe,
    pretrained: Pretrained,
    passages: Passages,
    batches: Batches,
) -> Trainer:
    record = job.record
    length = f"{record.budget:,.0f} seconds of steps" if record.budget else f"{recipe.steps:,} steps"
    log.info(
        f"{record.objective} on {job.args.model} ({model.device.type}, {recipe.precision}): {length} of "
        f"{recipe.batch_size} from {len(passages):,} passages at rate {recipe.lr:g}, training "
        f"{model.trained_values():,} values into {job.out.path}."
    )
    strategy = SingleProcess(model, recipe, passages)
    if job.data_parallel:
        stored = recipe.model_dump(mode="json")
        for_workers = Record(
            command="train", status="running", task=TEXT, recipe=stored, backbone=pretrained.pinned()
        )
        strategy = DataParallel(model, recipe, passages, record=for_workers)
    trainer = Trainer(
        model,
        recipe,
        strategy,
        job.work.training,
        lambda: math.nan,  # No checkpoint is selected.
        time.monotonic(),
        job.args.shared.checkpoint_every,
        most_seconds=record.budget or math.inf,
        evaluations=recipe.steps_at(job.args.eval_every),
        evaluate=lambda: {"validation_loss": measure_terms(model, recipe, batches)[0][TOKENS]},
    )
    strategy.timed = _Timer(job, trainer, batches)
    return trainer


def _conclude(job: PretrainingJob, trainer: Trainer, passages: int) -> None:
    """Note what the run cost, and warn of a loss that did not fall."""
    record, state, model = job.record, trainer.state, trainer.model
    record.steps, record.epochs = state.step, state.rows / passages
    record.cost = Cost(
        seconds=time.monotonic() - min(job.started, trainer.started),
        train_seconds=state.train_seconds,
        rows_per_second=state.rows / state.train_seconds if state.rows else None,
        peak_memory_mb=devices.peak_memory_mb(model.device),
        trained_values=model.trained_values() if state.rows else 0,
    )
    if not all(map(math.isfinite, record.terms.values())):
        raise RunError(
            "non_finite", f"The held-out loss is not finite. Try an --lr below {trainer.recipe.lr:g}."
        )
    if state.step and record.terms and record.terms[TOKENS] >= record.initial_terms[TOKENS]:
        message = (
            f"The held-out loss did not fall: it went from {record.initial_terms[TOKENS]:.3f} to "
            f"{record.terms[TOKENS]:.3f}. Try fewer --epochs, a lower --lr or more text."
        )
        _warn(job, [Notice("loss_rose", message)])


def _warn(job: PretrainingJob, notices: list[Notice]) -> None:
    job.record.warnings += notices
    for notice in notices:
        log.warning("%s", notice.message)
