"""`train`: check the request, find the rows and the folder, and hand over to the fitting."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from gluetune.api.results import describe_rows
from gluetune.api.rows import divide
from gluetune.api.run import Run, load
from gluetune.data.sources import EXAMPLES
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import catalog, plan
from gluetune.recipes.request import PathLike, Request, parse, with_config
from gluetune.runs.folder import RUNS, RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics


def train(
    task: Any,
    *,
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
    limit: int | None = None,
    shots: int | None = None,
    validation: PathLike | float | None = None,
    select_on: str | None = None,
    metric: str | None = None,
    init_from: PathLike | Run | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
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

    `task` is a benchmark's name, a file, a folder, an `hf://` address or a table in memory. Each
    keyword is the flag of its name, and None leaves it to `config` or to its default. `options` is
    `--set`, as in `{"lora.rank": 4}`. A `time_limit` that is a number counts seconds.
    """
    given = {name: value for name, value in locals().items() if name in Request.model_fields}
    started = time.monotonic()
    if resume and overwrite:
        raise UsageError("bad_option", "--resume keeps a run and --overwrite replaces it. Give one of them.")
    request, table = parse(Request, with_config(given | dict(table), config))
    catalog.load_plugins(request.plugin)
    named = [] if request.method is None else catalog.parse(request.method)
    takes_steps = plan.step_of(plan.completed(named)).steps != 0
    request.method = plan.spelled(named) or None
    if not takes_steps:
        _refuse_step_options(request)
    if request.automatic and request.select_on == "validation":
        raise UsageError("bad_option", "The automatic choice selects on held-out rows. Drop --select-on.")
    plan.check_options(request.options)
    if out is not None:
        RunFolder(Path(out)).check_free(overwrite=resume or overwrite, remedy="--resume or --overwrite")
        if request.init_from:
            RunFolder(Path(out)).check_is_not(request.init_from)

    rows = divide(task, request, table, takes_steps=takes_steps)
    headline_metrics(rows.task, request.metric)
    record = Record(
        command="train",
        status="running",
        task=rows.task,
        source=_address(task),
        request=request.identity(),
        data=describe_rows(rows.splits),
        warnings=rows.notices,
    )
    folder = RunFolder(Path(out)) if out is not None else _default_folder(record, resume=resume)
    with folder.claimed():
        folder.check_free(overwrite=resume or overwrite, remedy="--resume or --overwrite")
        earlier = folder.read() if resume and folder.exists() else None
        if earlier is not None and (difference := _difference(earlier, record)):
            raise UsageError(
                "other_run",
                f"{folder.path} was started with {difference}. Repeat its command, or use --overwrite.",
            )
        if earlier is not None and earlier.status == "finished":
            log.info("%s is already finished.", folder.path)
            return load(folder.path, device=request.device, **request.permissions)

        from gluetune.api.automatic import Automatic
        from gluetune.api.completion import complete
        from gluetune.api.fitting import Fitting

        if request.automatic:
            return complete(Automatic(request, rows, folder, started), record)
        return complete(Fitting(request, rows, folder, started), earlier or record)


def _refuse_step_options(request: Request) -> None:
    given = request.model_dump(
        include={"epochs", "steps", "time_limit", "lr", "select_on"}, exclude_defaults=True
    )
    if idle := [flag(name) for name, value in given.items() if value]:
        raise UsageError("bad_option", f"{request.method} takes no steps, so leave out {' and '.join(idle)}.")


def _address(task: Any) -> str | None:
    if not isinstance(task, str | os.PathLike) or task == "-":
        return None
    packaged = isinstance(task, str) and (task in EXAMPLES or find_benchmark(task))
    return str(Path(task).resolve()) if not packaged and Path(task).exists() else str(task)


def _default_folder(record: Record, *, resume: bool) -> RunFolder:
    for file in sorted(RUNS.glob("*/run.json"), key=lambda file: -file.stat().st_mtime) if resume else ():
        with suppress(UsageError):
            if not _difference(RunFolder(file.parent).read(), record):
                return RunFolder(file.parent)
    return RunFolder.fresh(record.task.name, record.request.get("method", ""))


def _difference(earlier: Record, record: Record) -> str | None:
    if earlier.command != record.command:
        return f"`gluetune {earlier.command}`"
    for key in sorted(earlier.request.keys() | record.request.keys()):
        if (value := earlier.request.get(key)) != record.request.get(key):
            name = "--set" if key == "options" else flag(key)
            return f"no {name}" if value is None else f"{name} {value}"
    if earlier.data != record.data or earlier.task.classes != record.task.classes:
        return "other rows"
    return None
