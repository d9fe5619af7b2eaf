"""`federate run`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gluetune.api.run import Run
from gluetune.api.running import private
from gluetune.api.running.checking import check_request
from gluetune.api.running.rows import with_label_range, without_leaks
from gluetune.api.running.starting import Destination, start
from gluetune.data.tables.classes import parse_classes
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.recipes.config import with_config
from gluetune.recipes.request import Keywords, PathLike, Request, as_seconds, parse, validated
from gluetune.sites import folders
from gluetune.sites.calling import Switchboard
from gluetune.sites.division import division
from gluetune.sites.folders import Roster
from gluetune.tasks.metrics import headline_metrics

_NO_ROWS = "the training rows are at the sites"
_NO_CODE = "sites run only their installed gluetune, on safetensors"
_NOT_HERE = {
    "simulate_clients": "the sites are the clients",
    "limit": f"{_NO_ROWS}. Give it to `federate join`",
    "shots": _NO_ROWS,
    "source": "sites train in one stage",
    "plugin": _NO_CODE,
    "trust_remote_code": _NO_CODE,
    "allow_pickle": _NO_CODE,
}
_Seconds = Annotated[float, Field(ge=0, le=7 * 24 * 3600), BeforeValidator(as_seconds)]


class _Patience(Keywords):
    wait: _Seconds
    round_timeout: Annotated[_Seconds, Field(gt=0)]


def run(
    folder: PathLike,
    *,
    wait: str | float = "2m",
    round_timeout: str | float = "30m",
    config: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Run:
    """Train on the rows of the federation's sites, and save an ordinary run. `options` are those of `train`.

    The run starts once every site has connected or, after `wait`, with those that have. A site that takes
    longer than `round_timeout` is left out of that round. Numbers count seconds.
    """
    started, path = time.monotonic(), Path(folder).expanduser()
    if isinstance(source := options.get("init_from"), Run):
        options["init_from"] = source.path
    request, table = parse(Request, with_config(options, config))
    patience = validated(_Patience, {"wait": wait, "round_timeout": round_timeout})
    _check(request, table)
    destination = Destination(out, resume, overwrite)
    destination.check(request)
    switchboard = Switchboard(path, list(Roster.read(path).sites), patience.wait, patience.round_timeout)
    with folders.alone(path, "run"):
        rows = division(path.resolve().name, request, table, switchboard, destination)
        headline_metrics(rows.task, request.metric)
        if destination.split_version(request) > 1 and (request.epsilon or not rows.scored):
            private.check_label_range(rows.task, request)
        if request.epsilon:
            private.check_upstream(request, rows.task, rows.training)
        rows = replace(rows, task=with_label_range(rows.task, request))
        rows = without_leaks(rows, [], request)
        if request.select_on != "none" and not rows.scored:
            raise UsageError("bad_option", "--select-on validation needs validation rows. Give --validation.")

        from gluetune.sites.cohort import Sites

        return start(request, [rows], destination, started, cohort=Sites(switchboard, rows.task))


def _check(request: Request, table: TableOptions) -> None:
    for name, reason in _NOT_HERE.items():
        if getattr(request, name):
            raise UsageError("not_for_sites", f"{flag(name)} cannot go with `federate run`: {reason}.")
    if request.select_on not in ("none", "validation") or (
        isinstance(request.validation, float) and request.validation
    ):
        raise UsageError(
            "not_for_sites",
            f"No rows can be held out, since {_NO_ROWS}. Give --validation FILE, and --select-on validation "
            "to choose a checkpoint by it.",
        )
    # Whether classes must be declared is known only once the sites have said what they hold.
    if not check_request(request, [None], {"kind": "number"}, federated=True):
        raise UsageError("not_for_sites", f"{request.method} takes no steps, so sites have nothing to do.")
    chosen_kind(table)
    if classes := table.get("classes"):
        parse_classes(classes)
