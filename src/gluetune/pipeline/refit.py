"""`--refit`: the saved model learns the held-out rows too, and a twin that has not seen them is scored.

The run itself is an ordinary one on all the rows, so it is checkpointed and resumed like any other. The twin
is trained after it, in a temporary folder. Training afresh suits every method, as a further pass would not.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from gluetune.core.deciders import ClassDecider
from gluetune.data.dataset import Split
from gluetune.errors import Interrupted, UsageError
from gluetune.messages import Notice, log
from gluetune.pipeline import scoring
from gluetune.pipeline.job import Fitted, Job
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Protocol

#: The share of `--time-limit` that the saved model gets. Its twin has fewer rows, but must also be scored.
_TIME_SHARE = 0.5
_ESTIMATED = (
    "The score is that of the same method trained without the held-out rows. The saved model learned "
    "those too, so it is probably a little better."
)


def check_arguments(args: TrainArguments, *, tasks: int, federated: bool) -> None:
    """Refuse `--refit` beside an option that needs some rows to stay unlearned, or that trains only once."""
    reasons = {
        "--epsilon": args.epsilon and "two models would spend the budget twice. Give --validation 0 instead",
        "a federation": (federated or args.simulate_clients) and "its rows stay with the clients. Drop one",
        "--limit or --shots": (args.limit or args.shots) and "those leave rows out on purpose. Drop one",
        "--early-stopping" if args.early_stopping else "--select-on": args.select_on != "none"
        and "no rows would be left to choose a checkpoint. Give the number of --epochs that it chose instead",
        "several tasks": tasks > 1 and "it scores one. Give --validation 0 instead",
        "the automatic choice": args.automatic
        and isinstance(args.validation, float)
        and args.validation
        and "that learns every row by itself, unless --validation holds some out. Drop both",
    }
    for option, reason in reasons.items():
        if args.refit and reason:
            raise UsageError("bad_combination", f"--refit cannot go with {option}: {reason}.")


def with_held_rows(rows: TaskSplits) -> TaskSplits:
    """Return the splits with every row that was cut from the training rows put back among them.

    Validation rows that the user gave stay unlearned, and so do those that choose a confidence threshold.
    """
    scored = rows.scored_from_training
    held = [row for split in (*filter(None, [rows.holdout]), *scored) for row in split.examples]
    if not held:
        log.info("No training row is held out, so --refit has nothing to add.")
        return rows
    examples = [*rows.training.examples, *held]
    training = Split("train", examples, max(len(examples), rows.training.full_size))
    rows = replace(rows, training=training, holdout=None, before_refit=rows)
    return replace(rows, scored=[], scored_with_leaks=None) if scored else rows


def fit_with_twin(job: Job, fit: Callable[[Job], Fitted]) -> Fitted:
    """Return the model that `fit` trains. Under `--refit`, a twin gives it its score and its calibration."""
    args, (rows, *_) = job.args, job.splits
    if (before := rows.before_refit) is None:
        return fit(job)
    job.args = args.replace(time_limit=args.time_limit and args.time_limit * _TIME_SHARE)
    fitted = fit(job)
    job.args = args
    twin_rows = replace(before, scored=before.scored if rows.estimated_on else [], threshold_rows=None)
    if not (twin_rows.scored or twin_rows.holdout):  # Every held-out row was a copy of a training row.
        return fitted
    log.info("Training again without the held-out rows, to score and calibrate the model on them.")
    with TemporaryDirectory(prefix="gluetune-") as scratch:
        twin = _twin_job(job, twin_rows, RunFolder(Path(scratch)))
        try:
            twin_fitted = fit(twin)
        except Interrupted as stop:
            remedy = f"repeat with {job.folder.resume_flags}"
            message = f"Stopped. The model is trained, but not yet scored. To go on, {remedy}."
            raise Interrupted(message, stop.signal_number) from None
        (fitted.estimated,) = scoring.calibrate_and_predict(twin, twin_fitted)
    protocol = job.record.protocol
    if protocol.calibrated_on == "none" and isinstance(decider := twin_fitted.model.decider, ClassDecider):
        fitted.model.decider, protocol.calibrated_on = decider, twin.record.protocol.calibrated_on
    if fitted.estimated:
        protocol.estimate = "holdout"
        job.record.warnings.append(Notice("estimated", _ESTIMATED))
    return fitted


def _twin_job(job: Job, rows: TaskSplits, folder: RunFolder) -> Job:
    """Return a new job like `job`, on `rows`, with the time that is left."""
    limit = job.args.time_limit
    left = limit and max(limit - job.seconds, limit * _TIME_SHARE / 2)
    args = job.args.replace(time_limit=left, target_accuracy=None, eval_every=None)
    record = job.record.model_copy(deep=True, update={"recipe": {}, "protocol": Protocol()})
    return Job(args, [rows], folder, record, time.monotonic())
