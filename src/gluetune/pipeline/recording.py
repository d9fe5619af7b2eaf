"""Writing a training run to its folder: when it begins, when it fails and when it has finished."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gluetune.core.hardware import describe_hardware
from gluetune.core.memory import Device, peak_memory_mb
from gluetune.errors import RunError, disk_full
from gluetune.files import is_disk_full, replacing
from gluetune.messages import Notice
from gluetune.methods import compose, plugins
from gluetune.pipeline import privacy, results
from gluetune.pipeline.job import Fitted, Job
from gluetune.pipeline.leaks import seen_by, upstream_models
from gluetune.pipeline.results import Answered
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Cost, Protocol, Provenance, Record, versions
from gluetune.runs.seen_rows import SeenRows

if TYPE_CHECKING:
    from gluetune.backbones.pretrained import Pretrained

_SAMPLES_SHOWN = 5
_SEEN_TASK = (
    "The starting model had already learned these very classes, as most inference models do from MNLI and "
    "SNLI. If the rows come from its training data or are like it, the score does not show what this run "
    "learned, and may be too high. Give another --model to find out."
)


def begin(
    job: Job,
    recipe: Recipe,
    pretrained: "Pretrained | None",
    device: Device,
    stages: Sequence[RunFolder] = (),
) -> None:
    """Write a new run's record, the hashes of the rows that it learns, and a copy of its plug-ins' code."""
    record = job.record
    record.recipe = recipe.model_dump(mode="json")
    record.backbone = pretrained.pinned() if pretrained else None
    if pretrained and pretrained.learned_inference:
        _record_inference_start(job, pretrained)
    record.versions, record.hardware = versions(), describe_hardware(device)
    code = plugins.sources(recipe.names())
    record.plugin_hashes = {name: source.digest for name, source in code.items()}
    seen = _seen_rows(job, stages)
    record.provenance = seen.provenance
    if ledger := job.splits[0].ledger:
        record.ledger_salt = privacy.register_run(ledger, job.splits[0].training)
    job.folder.begin(job.redacted_record())
    job.folder.log.touch()
    seen.save(job.folder)
    for name, source in code.items():
        with replacing(job.folder.plugin_copy(name)) as draft:
            draft.write_bytes(source.code)


def _record_inference_start(job: Job, pretrained: "Pretrained") -> None:
    """Note that the run's model had learned inference, and warn on each task that it may have learned."""
    record = job.record
    record.protocol.inference_models = [Path(pretrained.id).name]
    labels = set(map(str.casefold, pretrained.labels))
    for learned in record.learned:
        if len(learned.task.inputs) == 2 and set(map(str.casefold, learned.task.classes)) == labels:
            learned.warnings.append(Notice("seen_task", _SEEN_TASK))


def _seen_rows(job: Job, stages: Sequence[RunFolder]) -> SeenRows:
    """Return the rows that this run and every run upstream of it have seen, for later leak checks."""
    paths = [*map(Path, upstream_models(job.args)), *(stage.path for stage in stages)]
    seen = [seen_by(path) for path in dict.fromkeys(path.expanduser().resolve() for path in paths)]
    if job.args.epsilon:
        names = Provenance(private_tasks=[job.tasks[0].name])
        return SeenRows.union([*seen, SeenRows(provenance=names)]).without_hashes()
    # Rows that a method added, such as a teacher's unlabelled ones, come after the tasks' rows.
    added = job.rows.examples[sum(len(splits.training) for splits in job.splits) :]
    for splits in job.splits if compose.reads_training_rows(job.args) else ():
        rows = SeenRows.of(splits.task, splits.learned, [*added, *splits.validation_rows])
        seen.append(rows if len(splits.training) else rows.without_hashes())  # Empty, if sites hold them.
    return SeenRows.union(seen)


def resume(job: Job, recipe: Recipe) -> None:
    """Mark a stopped or failed run as running again."""
    job.record.status, job.record.error, job.record.recipe = "running", None, recipe.model_dump(mode="json")
    job.folder.write(job.redacted_record())


@contextmanager
def failures(job: Job) -> Iterator[None]:
    """Record in `run.json` why a run failed, and explain a full disk."""
    try:
        yield
    except RunError as error:
        if job.record.recipe:  # Before the run has begun, the folder may still hold an earlier one.
            job.record.status, job.record.error = "failed", Notice(error.code, error.message)
            job.folder.write(job.redacted_record())
        raise
    except OSError as error:
        if not is_disk_full(error):
            raise
        remedy = f"repeat the command with {job.folder.resume_flags}"
        raise disk_full(job.folder.destination, error, remedy) from error


def finish(job: Job, fitted: Fitted, predictions: Sequence[Answered]) -> None:
    """Save the weights and each task's predictions, compute the scores, and mark the run as finished."""
    record, model = job.record, fitted.model
    model.save(job.folder.weights, fitted.recipe)
    # A part could put anything from private rows in a warning whose code is allowed.
    model.report(record.findings, record.warnings, with_parts=not record.privacy)
    _record_cost(job, fitted)
    if (spent := record.privacy) and record.provenance:
        record.privacy = privacy.with_upstream(spent, record.provenance)
        record.provenance.private_runs.append((spent.noise_multiplier, spent.sample_rate, spent.steps))
    for splits, learned, answered in zip(job.splits, record.learned, predictions, strict=True):
        results.record_scores(learned, answered, metric=fitted.recipe.metric)
        _record_protocol(learned.protocol, splits, fitted, record)
        folder = RunFolder(job.folder.path, None if learned is record else learned.task.name)
        results.keep_predictions(folder, answered, private=record.is_private)
    results.finish(job.folder, job.redacted_record())
    if predictions[0] and not record.is_private:
        split, answers = predictions[0][0]
        stride = math.ceil(len(split) / _SAMPLES_SHOWN)
        job.samples = list(zip(split.examples[::stride], answers[::stride], strict=True))


def _record_protocol(protocol: Protocol, splits: TaskSplits, fitted: Fitted, record: Record) -> None:
    """Note how one task was trained, which `compare` needs to tell whether two runs are comparable."""
    rows = (
        sum(client.rows for client in record.federation.clients)
        if record.federation
        else len(splits.training)
    )
    protocol.trained_rows = min(rows, max(fitted.state.rows, protocol.trained_rows))
    protocol.available_rows = max(rows, splits.training.full_size)
    protocol.held_out_rows = splits.held_out_rows
    protocol.selected_on, protocol.selected_step = fitted.recipe.select_on, fitted.state.best_step
    protocol.stopped_step = fitted.state.step if fitted.state.stopped_early else None
    protocol.warm_starts, protocol.sources = record.protocol.warm_starts, record.protocol.sources
    protocol.teachers, protocol.inference_models = record.protocol.teachers, record.protocol.inference_models


def _record_cost(job: Job, fitted: Fitted) -> None:
    """Note the run's time and memory, and warn if it ran out of time or selected on the scored rows."""
    record, recipe, state = job.record, fitted.recipe, fitted.state
    rows_seen = max(state.rows, record.protocol.trained_rows)
    if state.step < recipe.steps and not state.stopped_early:
        message = f"Time ran out at step {state.step:,} of the {recipe.steps:,} planned."
        record.warnings.append(Notice("time_limit", message))
    if recipe.select_on == "validation":
        message = "The scored rows also chose the checkpoint, so the score is optimistic."
        record.warnings.append(Notice("selected_on_validation", message))
    record.cost = Cost(
        seconds=job.seconds,
        train_seconds=state.train_seconds,
        rows_per_second=rows_seen / state.train_seconds if rows_seen else None,
        peak_memory_mb=peak_memory_mb(fitted.model.device),
        trained_values=fitted.model.trained_values() if rows_seen else 0,
    )
