"""`train`: check the request and find the rows, before anything slow happens."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from gluetune.api import private
from gluetune.api.rows import divide_all
from gluetune.api.run import Run
from gluetune.api.starting import Destination, start
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.methods import catalog, plan
from gluetune.recipes.config import with_config
from gluetune.recipes.request import PathLike, Request, parse
from gluetune.recipes.resolve import traits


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
    simulate_clients: int | None = None,
    rounds: int | None = None,
    local_steps: int | None = None,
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

    `task` is a benchmark's name, a file, a folder, an `hf://` address or a table in memory. With
    `further_tasks`, one model learns them all. Each keyword is the flag of its name, and None leaves it
    to `config` or to its default. `options` is `--set`, as in `{"lora.rank": 4}`. A `time_limit` that is
    a number counts seconds.
    """
    given = {name: value for name, value in locals().items() if name in Request.model_fields}
    started = time.monotonic()
    request, table = parse(Request, with_config(given | dict(table), config))
    sources = (task, *further_tasks)
    takes_steps = check_request(request, sources, table)
    destination = Destination(out, resume, overwrite)
    destination.check(request)
    tasks = divide_all(sources, request, table, takes_steps=takes_steps)
    run = partial(start, request, tasks, destination, started)
    if not launched():
        return run()

    from gluetune.api.launched import train_together

    return train_together(request, tasks, partial(run, leads=True))


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def check_request(
    request: Request, sources: Sequence[Any], table: TableOptions, *, federated: bool = False
) -> bool:
    """Refuse what cannot work whatever the rows and the model are. Returns whether the method takes steps."""
    catalog.load_plugins(request.plugin)
    if request.teacher and not request.method:
        request.method = "distill"
    if request.automatic and (len(sources) > 1 or federated):
        request.method = "lora" if federated else "full"
    named = [] if request.method is None else catalog.parse(request.method)
    private.check_request(request, named, sources[0], table)
    specs = plan.completed(plan.requested(request, tasks=len(sources), federated=federated))
    if request.teacher and "learns_from_teacher" not in traits(specs):
        raise UsageError(
            "unused_option", f"{request.method} has no use for --teacher. Add +distill, or drop it."
        )
    takes_steps = plan.step_of(specs).steps != 0
    request.method = plan.spelled(named) or None
    if not takes_steps:
        _refuse_step_options(request)
    if request.automatic and request.select_on not in ("none", "holdout"):
        raise UsageError("bad_option", "The automatic choice selects on held-out rows. Drop --select-on.")
    plan.check_options(request.options)
    return takes_steps


def _refuse_step_options(request: Request) -> None:
    given = request.model_dump(
        include={"epochs", "steps", "rounds", "time_limit", "lr", "select_on"}, exclude_defaults=True
    )
    if idle := [flag(name) for name, value in given.items() if value]:
        raise UsageError("bad_option", f"{request.method} takes no steps, so leave out {' and '.join(idle)}.")
