"""`train`: check the request and find the rows, before anything slow happens."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from gluetune.api.run import Run
from gluetune.data.tables.options import TableOptions
from gluetune.pipeline.destination import Destination, start
from gluetune.pipeline.splits import split_tasks
from gluetune.pipeline.validate import check_no_class_is_dropped, validate_arguments
from gluetune.recipes.arguments import PathLike, TrainArguments, parse
from gluetune.recipes.config import with_config


def train(
    task: Any,
    *further_tasks: Any,
    model: PathLike | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    data_seed: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    time_limit: str | float | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    micro_batch_size: int | None = None,
    recompute: bool | None = None,
    checkpoint_every: int | None = None,
    train_split: str | None = None,
    limit: int | None = None,
    shots: int | None = None,
    validation: PathLike | float | None = None,
    select_on: str | None = None,
    metric: str | None = None,
    init_from: PathLike | Run | None = None,
    teacher: PathLike | Sequence[PathLike] | None = None,
    source: PathLike | Sequence[PathLike] | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    label_range: str | Sequence[float] | None = None,
    public_start: bool | None = None,
    simulate_clients: int | None = None,
    rounds: int | None = None,
    local_steps: int | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    data_dir: PathLike | None = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Run:
    """Fine-tune `model` on `task` by `method`, score it, and save it as a run.

    `task` is a benchmark's name, a file, a folder, an `hf://` address or a table in memory. With
    `further_tasks`, one model learns them all. Each keyword is the flag of its name, and None leaves it
    to `config` or to its default. `options` is `--set`, as in `{"lora.rank": 4}`. A `time_limit` that is
    a number counts seconds.
    """
    given = {name: value for name, value in locals().items() if name in TrainArguments.model_fields}
    started = time.monotonic()
    args, table = parse(TrainArguments, with_config(given | dict(table), config))
    return train_request((task, *further_tasks), args, table, Destination(out, resume, overwrite), started)


def train_request(
    sources: Sequence[Any],
    args: TrainArguments,
    table: TableOptions,
    destination: Destination,
    started: float,
    split_version: int | None = None,
) -> Run:
    """Train a parsed request. A study gives `split_version`, so that all its runs hold out the same rows."""
    takes_steps = validate_arguments(args, sources, table)
    destination.check(args)
    split_version = split_version or destination.split_version(args)
    tasks = split_tasks(sources, args, table, takes_steps=takes_steps, split_version=split_version)
    check_no_class_is_dropped(args, tasks, declared=bool(table.get("classes")))
    run = partial(start, args, tasks, destination, started, split_version=split_version)
    if not _under_torchrun():
        return run()

    from gluetune.pipeline.torchrun import train_together

    return train_together(args, tasks, partial(run, leads=True))


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ
