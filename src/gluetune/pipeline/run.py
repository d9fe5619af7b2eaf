"""One training run, from top to bottom.

By the time that `run_training` is called, `launch.py` has validated the arguments, split the rows, left
leaked rows out of the validation split, and locked the run's folder. `_fit` takes steps 1 to 6,
and `run_training` ends with step 7.

A `Job` holds the run's arguments, rows and folder, and a `Recipe` its settings with the defaults filled in.
A model is a backbone, a readout (the head or prompt) for each task, and the parts that methods attach, such
as LoRA's matrices. A `Lesson` gives the training rows and teachers to whichever of those needs them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.core.network import Network
from gluetune.core.seeds import derive, seeded
from gluetune.core.time_limit import enforcing
from gluetune.errors import RunError
from gluetune.messages import log
from gluetune.pipeline import recording, refit, scoring
from gluetune.pipeline.job import Fitted, Job
from gluetune.pipeline.monitoring import validation_metrics
from gluetune.pipeline.recipe import enrol_rows, measure_defaults, resolve_recipe, starting_run
from gluetune.pipeline.stages.teachers import Teachers
from gluetune.pipeline.stages.upstream import rewrite_rows, run_stages
from gluetune.recipes.recipe import Recipe
from gluetune.training import memory
from gluetune.training.build import add_training_parts, build_model, make_step, prepare_parts
from gluetune.training.data_parallel import DataParallel
from gluetune.training.fedavg.rounds import FedAvg
from gluetune.training.fedavg.simulation import Simulation
from gluetune.training.pieces import has_plugin_step
from gluetune.training.precision import save_calibration
from gluetune.training.state import TrainerState
from gluetune.training.strategies import SingleProcess, Strategy
from gluetune.training.trainer import Trainer, selection_steps
from gluetune.training.warm_start import warm_start

_FEWEST_STOPPING_ROWS = 30


def run_training(job: Job) -> None:
    """Train, score and save one run, or resume it from the checkpoint in its folder."""
    device = devices.find_device(job.args.device)
    devices.reset_peak_memory(device)
    with recording.failures(job), explaining_lack_of_memory():
        if job.args.automatic:
            # It is imported late because its scikit-learn would cost every other run 90 MB.
            from gluetune.pipeline.automl.run import choose_model

            fitted = choose_model(job, device)
        else:
            fitted = refit.fit_with_twin(job, partial(_fit, device=device))

        # 7. Calibrate, predict the validation rows, and save the weights, predictions and score.
        predictions = scoring.calibrate_and_predict(job, fitted)
        recording.finish(job, fitted, predictions)


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as cause:
        remedy = "Repeat with --resume, and --recompute or a low --micro-batch-size."
        raise RunError("out_of_memory", f"The device ran out of memory. {remedy}") from cause


def _fit(job: Job, device: torch.device) -> Fitted:
    """Train the model and the method that the user named. Whatever can refuse the run comes first."""
    is_new = not job.record.recipe
    if job.args.simulate_clients:
        job.clients = Simulation(job.rows.examples, job.args.simulate_clients, job.splits[0].ledger)
    teachers = Teachers(job.args, job.tasks)
    if is_new:
        job.record.protocol.teachers = teachers.names()

    with enforcing(job.time_limit if is_new else None):
        # 1. Fill in the defaults, or read back the recipe that the run was started with.
        recipe, pretrained = resolve_recipe(job, device)

        # 2. Let methods annotate or add training rows, as distillation does. More rows need more steps.
        if rewrite_rows(job, recipe, pretrained, train=run_training) and is_new:
            recipe, _ = resolve_recipe(job, device, pretrained)

        # 3. Deal the rows to federated clients, or calibrate the noise of DP-SGD, if the run has either.
        recipe = enrol_rows(job, recipe, pretrained, resumed=not is_new)

        # 4. Build the model, and let its parts initialise from the rows. A transfer method first trains its
        # source runs, each by this same function.
        if not is_new and job.folder.checkpoint.exists():
            lesson = job.lesson(teachers.model)
            # The trainer loads the weights.
            model = build_model(recipe, job.tasks, pretrained, device, run=job.folder)
        else:
            recipe, sources = run_stages(job, recipe, pretrained, train=run_training)
            lesson = job.lesson(teachers.model, sources)
            model = _initial_model(job, recipe, pretrained, device, lesson)
        add_training_parts(model, recipe, lesson)

        # 5. Measure the defaults that need a model, and write run.json, after which the run can be resumed.
        if is_new:
            recipe = measure_defaults(job, model, recipe)
            if recipe.steps and has_plugin_step(recipe):
                make_step(model, recipe)  # An optimiser that cannot work is refused before a run exists.
            recording.begin(job, recipe, pretrained, model.device, lesson.sources)
        else:
            recording.resume(job, recipe)
        save_calibration(model, recipe, job.folder)

    # 6. Take the optimiser steps. A method such as `probe` takes none: it solved for its head in step 4.
    state = _train(job, model, recipe, lesson) if recipe.steps else TrainerState()
    _finish_parts(job, model, lesson)
    state.train_seconds += job.seconds_in_parts
    return Fitted(Network(model), recipe, state)


def _initial_model(
    job: Job, recipe: Recipe, pretrained: Pretrained | None, device: torch.device, lesson: Lesson
) -> Model:
    """Build the model, and initialise it from `--init-from` and the training rows."""
    available = memory.DeviceMemory.on(device)
    if pretrained and recipe.steps:
        memory.check_loads(pretrained, recipe, device, trains=True)

    def initialize(model: Model) -> None:
        if source := starting_run(job.args):
            warm_start(model, recipe, *source, job.args)
        with job.timing_parts(), seeded(derive(recipe.seed, "prepare")):
            model.backbone.prepare(lesson)  # A small model builds its vocabulary here.
            for readout in model.readouts.values():
                readout.prepare(lesson)
        job.check_rows_fit(model, recipe)
        if recipe.steps:
            # Even the lengths of private rows are private, so the estimate assumes the longest.
            memory.check_fits(model, recipe, () if recipe.privacy else job.rows.examples, available)

    model = build_model(recipe, job.tasks, pretrained, device, initialize=initialize)
    with job.timing_parts():
        prepare_parts(model, recipe, list(model.parts), lesson)
    return model


def _train(job: Job, model: Model, recipe: Recipe, lesson: Lesson) -> TrainerState:
    """Run the trainer to the last step, and leave the selected weights in the model."""
    holders = f"{len(job.enrolled):,} clients" if job.clients else f"{len(job.rows):,} rows"
    log.info(
        f"{recipe.method} on {recipe.model} ({model.device.type}, {recipe.precision}): "
        f"{recipe.steps:,} steps of {recipe.batch_size} from {holders} "
        f"at rate {recipe.lr:g}, training {model.trained_values():,} values into {job.folder.destination}."
    )

    if recipe.early_stopping and (count := len(selection_steps(recipe))) <= recipe.early_stopping + 1:
        log.warning(
            f"With only {count} evaluations, --early-stopping cannot stop this run. Lower --eval-every."
        )
    selecting = sum(len(split) for splits in job.splits for split in splits.selection)
    if recipe.early_stopping and selecting < _FEWEST_STOPPING_ROWS:
        log.warning(f"--early-stopping goes by only {selecting} held-out rows, so chance may stop this run.")

    def validate() -> float:
        _finish_parts(job, model, lesson)
        return scoring.validation_score(job, Network(model), recipe)

    trainer = Trainer(
        model,
        recipe,
        _choose_strategy(job, model, recipe),
        job.folder,
        validate,
        job.started,
        job.args.checkpoint_every,
        most_seconds=job.args.time_limit or math.inf,
        evaluations=recipe.steps_at(job.args.eval_every),
        evaluate=lambda: validation_metrics(job, model, recipe, lesson),
        listeners=job.listeners,
    )
    trainer.run()
    trainer.save()  # Scoring can take long, and stopping it must not lose the training.
    trainer.strategy.conclude(job.record, trainer.state.step)
    job.started, job.resumed_from_step = trainer.started, trainer.resumed_from_step
    job.record.protocol.calibrated_on = "none"  # Training has undone any calibration from before it.
    return trainer.state


def _choose_strategy(job: Job, model: Model, recipe: Recipe) -> Strategy:
    if job.clients:
        return FedAvg(model, recipe, job.clients, job.enrolled)
    if job.data_parallel:
        return DataParallel(model, recipe, job.rows.examples, record=job.record)
    return SingleProcess(model, recipe, job.rows.examples, job.account)


def _finish_parts(job: Job, model: Model, lesson: Lesson) -> None:
    """Let each part do what it must before the model is scored, such as solving for its head."""
    with job.timing_parts():
        for part in model.parts.values():
            part.finish(model, lesson)
