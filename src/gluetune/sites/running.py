"""`federate run`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gluetune.api.run import Run
from gluetune.data.tables.classes import parse_classes
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.pipeline import privacy
from gluetune.pipeline.destination import Destination, start
from gluetune.pipeline.splits import with_label_range, without_leaks
from gluetune.pipeline.validate import validate_arguments
from gluetune.recipes.arguments import Keywords, PathLike, TrainArguments, as_seconds, parse, validated
from gluetune.recipes.config import with_config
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
    args, table = parse(TrainArguments, with_config(options, config))
    patience = validated(_Patience, {"wait": wait, "round_timeout": round_timeout})
    _check(args, table)
    destination = Destination(out, resume, overwrite)
    destination.check(args)
    switchboard = Switchboard(path, list(Roster.read(path).sites), patience.wait, patience.round_timeout)
    with folders.alone(path, "run"):
        rows = division(path.resolve().name, args, table, switchboard, destination)
        headline_metrics(rows.task, args.metric)
        if destination.split_version(args) > 1 and (args.epsilon or not rows.scored):
            privacy.check_label_range(rows.task, args)
        if args.epsilon:
            privacy.check_upstream(args, rows.task, rows.training)
        rows = replace(rows, task=with_label_range(rows.task, args))
        rows = without_leaks(rows, [], args)
        if args.select_on != "none" and not rows.scored:
            raise UsageError("bad_option", "--select-on validation needs validation rows. Give --validation.")

        from gluetune.sites.cohort import Sites

        return start(args, [rows], destination, started, cohort=Sites(switchboard, rows.task))


def _check(args: TrainArguments, table: TableOptions) -> None:
    for name, reason in _NOT_HERE.items():
        if getattr(args, name):
            raise UsageError("not_for_sites", f"{flag(name)} cannot go with `federate run`: {reason}.")
    if args.select_on not in ("none", "validation") or (
        isinstance(args.validation, float) and args.validation
    ):
        raise UsageError(
            "not_for_sites",
            f"No rows can be held out, since {_NO_ROWS}. Give --validation FILE, and --select-on validation "
            "to choose a checkpoint by it.",
        )
    # Whether classes must be declared is known only once the sites have said what they hold.
    if not validate_arguments(args, [None], {"kind": "number"}, federated=True):
        raise UsageError("not_for_sites", f"{args.method} takes no steps, so sites have nothing to do.")
    chosen_kind(table)
    if classes := table.get("classes"):
        parse_classes(classes)
