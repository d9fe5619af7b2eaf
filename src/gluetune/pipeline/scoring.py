"""Seeing a run through: fit it, calibrate it, score it and write it down, or record why it failed."""

import math

import torch

from gluetune.api.results import Answered, finish, keep_predictions, record_scores, truncation
from gluetune.core import devices
from gluetune.core.inference import count_cut, score_table
from gluetune.core.interfaces import Findings
from gluetune.errors import RunError, disk_full
from gluetune.files import is_disk_full
from gluetune.messages import Notice
from gluetune.pipeline import privacy
from gluetune.pipeline.automl.run import Automatic
from gluetune.pipeline.run import Fitted, Fitting, Job
from gluetune.pipeline.splits import TaskSplits
from gluetune.readouts.calibration import calibrate, fit_temperature
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Cost, Record, TaskRecord
from gluetune.tasks.task import Example, Prediction
from gluetune.training.build import for_prediction
from gluetune.training.checkpoints import write_tensors

_SAMPLES = 5
_OUT_OF_MEMORY = (
    "The device ran out of memory. Repeat with --resume, and --recompute or a low --micro-batch-size."
)


def complete(job: Fitting | Automatic, record: Record) -> tuple[int, list[tuple[Example, Prediction]]]:
    """Train, score and save a run. Returns the step that it resumed from, and a few scored rows to show."""
    try:
        return _complete(job, record)
    except OSError as error:
        if not is_disk_full(error):
            raise
        remedy = f"repeat the command with --out {job.folder.destination} --resume, and no --overwrite"
        raise disk_full(job.folder.destination, error, remedy) from error


def _complete(job: Fitting | Automatic, record: Record) -> tuple[int, list[tuple[Example, Prediction]]]:
    device = devices.find_device(job.args.device)
    devices.reset_peak_memory(device)
    try:
        try:
            fitted = job.fit(record, device)
            learned = list(zip(job.tasks, record.learned, strict=True))
            answers = [_calibrate_and_predict(rows, fitted, own) for rows, own in learned]
        except torch.OutOfMemoryError as cause:
            raise RunError("out_of_memory", _OUT_OF_MEMORY) from cause
    except RunError as error:
        if record.recipe:  # Before that, the folder may still hold an earlier run.
            record.status, record.error = "failed", Notice(error.code, error.message)
            job.folder.write(record)
        raise

    write_tensors(job.folder.weights, for_prediction(fitted.model, fitted.recipe))
    fitted.model.backbone.report(Findings(record.findings, record.warnings))
    if not record.privacy:  # What a part finds comes from the rows.
        for part in fitted.model.parts.values():
            part.report(fitted.model, Findings(record.findings, record.warnings))
    _record_training(job, fitted, record)
    is_private = fitted.recipe.privacy is not None
    if (spent := record.privacy) and record.provenance:
        record.privacy = privacy.with_upstream(spent, record.provenance)
        record.provenance.private_runs.append((spent.noise_multiplier, spent.sample_rate, spent.steps))
    for (rows, own), answered in zip(learned, answers, strict=True):
        record_scores(own, answered, metric=fitted.recipe.metric)
        _record_protocol(rows, fitted, own, record)
        keep_predictions(
            RunFolder(job.folder.path, None if own is record else own.task.name), answered, private=is_private
        )
    finish(job.folder, record)
    samples = []
    for split, predictions in () if is_private else answers[0][:1]:
        stride = math.ceil(len(split) / _SAMPLES)
        samples = list(zip(split.examples[::stride], predictions[::stride], strict=True))
    return fitted.resumed_from_step, samples


def _calibrate_and_predict(rows: TaskSplits, fitted: Fitted, record: TaskRecord) -> Answered:
    model, recipe, protocol = fitted.model.facing(rows.task.name), fitted.recipe, record.protocol
    answer = model.readout.answer
    if rows.holdout and protocol.calibrated_on == "none":
        scores, _ = score_table(model, rows.holdout.examples, recipe.micro_batch_size)
        calibrate(answer, scores, rows.holdout.examples, recipe.metric)
        protocol.calibrated_on = "holdout"
    answered, cut = list(fitted.estimated), 0
    for split in rows.scored:
        scores, own_cut = score_table(model, split.examples, recipe.micro_batch_size)
        if rows.task.columns and rows.task.kind == "class" and protocol.calibrated_on == "none":
            # A temperature changes no answer, so the scored rows can set it without flattering the score.
            fit_temperature(answer, scores, split.examples)
            protocol.calibrated_on = "validation"
        answered.append((split, answer.predictions(scores, split.examples)))
        cut += own_cut
    prefix = f"{rows.task.name} " if protocol.joint_with else ""
    cut_in_training = sum(row.startswith(prefix) for row in fitted.position.cut)
    # A solved head took no steps that could have counted them.
    if recipe.max_length and not recipe.steps and model.trained_values():
        cut_in_training = count_cut(model, rows.training.examples[: protocol.trained_rows])
    record.warnings += truncation(cut_in_training, "training rows", recipe.max_length)
    record.warnings += truncation(cut, "scored rows", recipe.max_length)
    return answered


def _record_protocol(rows: TaskSplits, fitted: Fitted, learned: TaskRecord, record: Record) -> None:
    protocol, position = learned.protocol, fitted.position
    held = (
        sum(client.rows for client in record.federation.clients) if record.federation else len(rows.training)
    )
    protocol.trained_rows = min(held, max(position.rows, protocol.trained_rows))
    protocol.available_rows = max(held, rows.training.full_size)
    protocol.selected_on, protocol.selected_step = fitted.recipe.select_on, position.best_step
    protocol.warm_starts, protocol.sources = record.protocol.warm_starts, record.protocol.sources
    protocol.teachers = record.protocol.teachers


def _record_training(job: Job, fitted: Fitted, record: Record) -> None:
    recipe, position = fitted.recipe, fitted.position
    rows_seen = max(position.rows, record.protocol.trained_rows)
    if position.step < recipe.steps:
        message = f"Time ran out at step {position.step:,} of the {recipe.steps:,} planned."
        record.warnings.append(Notice("time_limit", message))
    if recipe.select_on == "validation":
        message = "The scored rows also chose the checkpoint, so the score is optimistic."
        record.warnings.append(Notice("selected_on_validation", message))
    record.cost = Cost(
        seconds=job.seconds,
        train_seconds=position.train_seconds,
        rows_per_second=rows_seen / position.train_seconds if rows_seen else None,
        peak_memory_mb=devices.peak_memory_mb(fitted.model.device),
        trained_values=fitted.model.trained_values() if rows_seen else 0,
    )
