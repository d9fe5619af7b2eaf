"""Scoring an existing model on labelled rows."""

import os
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from annotated_types import Ge

from gluetune.analysis.slices import slicing_columns
from gluetune.core.hardware import describe_hardware
from gluetune.core.memory import Device, peak_memory_mb, reset_peak_memory
from gluetune.data import sampling
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.pipeline.handoff import with_scored_rows
from gluetune.pipeline.language_models.wording import draw_demonstrations
from gluetune.pipeline.leaks import benchmark_warnings, leak_warnings, seen_by, without_learned_rows
from gluetune.pipeline.opening import open_model
from gluetune.pipeline.predictor import OpenModel
from gluetune.pipeline.results import Answered, describe_rows, record_scores, truncation
from gluetune.recipes.arguments import PathLike, PromptArguments
from gluetune.recipes.options import Seed
from gluetune.runs.record import Cost, Record, Rows, versions
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import NO_ANSWER, UNPARSED, Prediction, Task


class EvaluateArguments(PromptArguments):
    """The validated options of `gluetune.evaluate`, which documents them."""

    split: str | None = None
    as_task: str | None = None
    limit: int | None = None
    by: str | None = None
    metric: str | None = None
    shots: Annotated[int, Ge(0)] = 0
    seed: Seed = 0
    data_seed: Seed = 0
    data_dir: Path | None = None


class EvaluationPlan(NamedTuple):
    """A model that has not loaded yet, and the rows that it will be scored on."""

    source: OpenModel
    dataset: Dataset
    splits: Sequence[Split]
    metric: str | None
    #: The splits as they were read, before `leaked` rows were left out.
    data: dict[str, Rows]
    leaked: int
    notices: list[Notice]


def plan_evaluation(
    model: PathLike, task: Any, args: EvaluateArguments, table: TableOptions
) -> EvaluationPlan:
    """Read the labelled rows of `task` that `model` has not learned, and refuse whatever cannot work."""
    source = open_model(model, args, table, task, args.as_task)
    dataset = open_dataset(
        task,
        data_dir=args.data_dir,
        like=source.table_task,
        keep=[args.by] if args.by else [],
        allow_unknown=True,
        **table,
    )
    splits = dataset.labelled_splits(args.split)
    if args.limit is not None:
        splits = [sampling.limit(each, args.limit, args.data_seed, whole_groups=True) for each in splits]
    metric = args.metric
    if metric is None and dataset.task == source.table_task:
        metric = source.metric
    headline_metrics(dataset.task, metric)
    slicing_columns(dataset.task, [example for each in splits for example in each.examples], args.by)

    data, seen, leaked = describe_rows(splits), seen_by(model), 0
    if source.for_task:
        demonstrations = draw_demonstrations(dataset, args.shots, args.seed)
        source = source.for_task(dataset.task, demonstrations)
        seen = SeenRows.union([seen, SeenRows.of(dataset.task, demonstrations)])
    if isinstance(task, str) and find_benchmark(task):
        leak_notices = benchmark_warnings(splits, seen)
    else:
        given_rows = sum(map(len, splits))
        splits = list(filter(len, (without_learned_rows(each, seen) for each in splits)))
        if not splits:
            raise UsageError(
                "leak",
                f"{os.fspath(model)} was trained on all {given_rows:,} of these rows, or on near-copies of "
                "them, so a score would say nothing of new text. Give rows that it has not seen, or use "
                "`predict`.",
            )
        leaked = given_rows - sum(map(len, splits))
        leak_notices = leak_warnings(leaked, given_rows - leaked, seen)
    return EvaluationPlan(source, dataset, splits, metric, data, leaked, leak_notices)


def evaluate_plan(plan: EvaluationPlan, args: EvaluateArguments) -> tuple[Record, Answered]:
    """Load the model and predict the plan's rows. Returns the scores and the predictions."""
    started = time.monotonic()
    source, dataset, splits, metric, data, leaked, leak_notices = plan
    reset_peak_memory(None if source.standalone else _find_device(args.device))
    predictor = source.predictor(dataset.task)
    inferred = predictor([example for each in splits for example in each.examples])
    wrong = unparsed(dataset.task)
    answers = (wrong if answer == NO_ANSWER else answer for answer in inferred.predictions)
    answered = [(each, list(islice(answers, len(each)))) for each in splits]
    cut = truncation(inferred.cut, "rows", predictor.recipe.max_length)

    record = Record(
        command="evaluate",
        status="running",
        task=dataset.task,
        recipe=predictor.recipe.model_dump(mode="json"),
        backbone=source.backbone,
        plugin_hashes=source.plugin_hashes,
        privacy=source.privacy,
        corrections=dataset.corrections,
        data=data,
        leak=leaked,
        protocol=source.protocol.model_copy(),
        warnings=dataset.notices + leak_notices + cut + predictor.notices(),
        versions=versions(),
        hardware=describe_hardware(predictor.device),
    )
    if prompted := predictor.prompted:
        record.language_model = prompted.record() if prompted.task == dataset.task else None
        record.usage = prompted.usage
        record.request, record.recipe["seed"] = args.prompt_options(), args.seed
        record.unparsed = len(prompted.unparsed)
    record_scores(record, answered, metric=metric, by=args.by)
    if handoff := source.threshold.handoff:
        record.handoff = with_scored_rows(handoff, dataset.task, answered)
    memory = peak_memory_mb(predictor.device)
    record.cost = Cost(seconds=time.monotonic() - started, peak_memory_mb=memory)
    return record, answered


def _find_device(name: str | None) -> Device:
    from gluetune.core.devices import find_device  # This is where torch is first imported.

    return find_device(name)


def unparsed(task: Task) -> Prediction:
    """Return what is scored for a reply that held no answer. For a number, it is the middle of the range."""
    if task.kind == "number":
        return Prediction(sum(task.bounds or (0.0, 0.0)) / 2)
    return Prediction((UNPARSED,) if task.kind == "multilabel" else UNPARSED)
