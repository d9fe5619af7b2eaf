"""Scoring an existing model on labelled rows."""

import os
import time
from pathlib import Path
from typing import Any

from gluetune.analysis.slices import slicing_columns
from gluetune.core.hardware import describe_hardware
from gluetune.core.memory import Device, peak_memory_mb, reset_peak_memory
from gluetune.data import sampling
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.leaks import benchmark_warnings, leak_warnings, seen_by, without_learned_rows
from gluetune.pipeline.predictor import open_model
from gluetune.pipeline.results import Answered, describe_rows, record_scores, truncation
from gluetune.recipes.arguments import PathLike, Runtime
from gluetune.recipes.options import Seed
from gluetune.runs.record import Cost, Record, versions
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics


class EvaluateArguments(Runtime):
    """The validated options of `gluetune.evaluate`, which documents them."""

    split: str | None = None
    as_task: str | None = None
    limit: int | None = None
    by: str | None = None
    metric: str | None = None
    data_seed: Seed = 0
    data_dir: Path | None = None


def evaluate_model(
    model: PathLike, task: Any, args: EvaluateArguments, table: TableOptions
) -> tuple[Record, Answered]:
    """Predict the labelled rows of `task` that `model` has not learned.

    Returns the scores and the predictions.
    """
    started = time.monotonic()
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

    reset_peak_memory(None if source.standalone else _find_device(args.device))
    predictor = source.predictor(dataset.task)
    answers = [predictor(each.examples) for each in splits]
    answered = [(each, inferred.predictions) for each, inferred in zip(splits, answers, strict=True)]
    cut = truncation(sum(inferred.cut for inferred in answers), "rows", predictor.recipe.max_length)

    record = Record(
        command="evaluate",
        status="running",
        task=dataset.task,
        recipe=predictor.recipe.model_dump(mode="json"),
        backbone=source.backbone,
        plugin_hashes=source.plugin_hashes,
        privacy=source.privacy,
        data=data,
        leak=leaked,
        protocol=source.protocol.model_copy(),
        warnings=dataset.notices + leak_notices + cut + predictor.notices(),
        versions=versions(),
        hardware=describe_hardware(predictor.device),
    )
    record_scores(record, answered, metric=metric, by=args.by)
    memory = peak_memory_mb(predictor.device)
    record.cost = Cost(seconds=time.monotonic() - started, peak_memory_mb=memory)
    return record, answered


def _find_device(name: str | None) -> Device:
    from gluetune.core.devices import find_device  # This is where torch is first imported.

    return find_device(name)
