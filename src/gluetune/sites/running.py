"""`federate run`."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gluetune.api.rows import Division
from gluetune.api.run import Run
from gluetune.api.starting import Destination, start
from gluetune.api.train import check_request
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.classes import parse_classes
from gluetune.data.tables.labels import chosen_kind
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.recipes.config import with_config
from gluetune.recipes.request import Keywords, PathLike, Request, as_seconds, parse, validated
from gluetune.runs.folder import RunFolder
from gluetune.sites import folders
from gluetune.sites.calling import Switchboard, present
from gluetune.sites.folders import Roster
from gluetune.sites.holding import with_kind
from gluetune.sites.letters import Declared, Form
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Task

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
    board = Switchboard(path, list(Roster.read(path).sites), patience.wait, patience.round_timeout)
    with folders.alone(path, "run"):
        rows = _division(path.resolve().name, request, table, board, destination)
        headline_metrics(rows.task, request.metric)
        if request.select_on != "none" and not rows.scored:
            raise UsageError("bad_option", "--select-on validation needs validation rows. Give --validation.")

        from gluetune.sites.cohort import Sites

        return start(request, [rows], destination, started, cohort=Sites(board, rows.task))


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


def _division(
    name: str, request: Request, table: TableOptions, board: Switchboard, destination: Destination
) -> Division:
    """No training rows, and the coordinator's own to score on."""
    given = request.validation if isinstance(request.validation, str) else None
    dataset = None
    if given and (table.get("classes") or table.get("kind") == "number"):
        dataset = open_dataset(given, data_dir=request.data_dir, **with_kind(given, table))
        dataset.labelled_splits()  # Its mistakes should not have to wait for the sites.
    form = _earlier_form(destination) or _commonest_form(board)
    task = _declared(form, table).task(name)
    if form.benchmark and request.validation != 0:
        source = given or form.benchmark
        dataset = open_dataset(source, data_dir=request.data_dir, like=task, **(table if given else {}))
    if dataset is None:
        return Division(task, Split("train", [], 0), None, [], [], [])
    if (found := Form.of(dataset.task)) != form:
        raise UsageError("other_task", f"--validation {given} has {found}, and the sites have {form}.")
    if not form.benchmark:
        task = replace(dataset.task, name=name)
    scored = _scored(dataset, task, given)
    selection = scored if request.select_on == "validation" else []
    return Division(task, Split("train", [], 0), None, selection, scored, dataset.notices, form.benchmark)


def _scored(dataset: Dataset, task: Task, given: str | None) -> list[Split]:
    splits = dataset.labelled_splits()
    if given is None or len(splits) > 1:
        return splits
    return [replace(splits[0], name="validation" if task.columns else "unofficial")]


def _earlier_form(destination: Destination) -> Form | None:
    """So that a finished run is skipped without its sites."""
    if destination.resume and destination.out and (earlier := RunFolder(Path(destination.out))).exists():
        return Form.of(earlier.read().task)
    return None


def _commonest_form(board: Switchboard) -> Form:
    """A site with rows of another form refuses the run, and is reported then."""
    return Counter(reply.form for reply in present(board).values()).most_common(1)[0][0]


def _declared(form: Form, table: TableOptions) -> Declared:
    if form.benchmark:
        return Declared(form=form)
    if (kind := chosen_kind(table)) not in (None, form.kind):
        raise UsageError(
            "other_task", f"--kind is {kind}, and the sites have {form}. Change it, here or there."
        )
    classes = table.get("classes")
    if form.kind == "number" and (classes or kind is None):
        raise UsageError(
            "other_task",
            "The sites read their labels as numbers. Give --kind number and no --classes, or have them join "
            "with --classes.",
        )
    if form.kind != "number" and not classes:
        raise UsageError(
            "needs_classes", "Sites do not send their label names. Declare them with --classes A,B,C."
        )
    return Declared(form=form, classes=parse_classes(classes) if classes else ())
