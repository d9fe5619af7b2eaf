"""`evaluate`: score a model on labelled rows."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from gluetune.analysis.slices import slicing_columns
from gluetune.api.results import Evaluation, describe_rows, record_scores, store, truncation
from gluetune.data import sampling
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.leaks import benchmark_warnings, leak_warnings, seen_by, without_learned_rows
from gluetune.pipeline.predictor import open_model
from gluetune.recipes.arguments import PathLike, Runtime, Seed, parse
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Cost, Record
from gluetune.runs.versions import versions
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics


class _Options(Runtime):
    data_seed: Seed = 0
    data_dir: Path | None = None


def evaluate(
    model: PathLike,
    task: Any,
    *,
    split: str | None = None,
    as_task: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    metric: str | None = None,
    data_seed: int = 0,
    data_dir: PathLike | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Evaluation:
    """Score `model` (a run, a hub id or a model folder) on a split of `task`.

    Labels are matched by name. Of a table, the rows that the run was trained on are left out. `by`
    also scores the rows of each value of a column. With `out`, the
    predictions and the score are kept as a run.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    started = time.monotonic()
    options, table = parse(_Options, given | dict(table))
    folder = None if out is None else RunFolder(Path(out))
    if folder:
        folder.check_free(overwrite=overwrite)
        folder.check_is_not(model)
    source = open_model(model, options, table, task, as_task)
    dataset = open_dataset(
        task,
        data_dir=options.data_dir,
        like=source.table_task,
        keep=[by] if by else [],
        allow_unknown=True,
        **table,
    )
    splits = dataset.labelled_splits(split)
    if limit is not None:
        splits = [sampling.limit(each, limit, options.data_seed, whole_groups=True) for each in splits]
    if metric is None and dataset.task == source.table_task:
        metric = source.metric
    headline_metrics(dataset.task, metric)
    slicing_columns(dataset.task, [example for each in splits for example in each.examples], by)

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

    from gluetune.core import devices

    devices.reset_peak_memory(devices.find_device(options.device))
    predictor = source.predictor(dataset.task)
    answers = [predictor(each.examples) for each in splits]
    answered = [(each, own.predictions) for each, own in zip(splits, answers, strict=True)]
    cut = truncation(sum(own.cut for own in answers), "rows", predictor.recipe.max_length)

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
        hardware=devices.describe_hardware(predictor.device),
    )
    record_scores(record, answered, metric=metric, by=by)
    memory = devices.peak_memory_mb(predictor.device)
    record.cost = Cost(seconds=time.monotonic() - started, peak_memory_mb=memory)
    if folder:
        store(folder, record, answered, overwrite=overwrite)
    return Evaluation.of(record, folder)
