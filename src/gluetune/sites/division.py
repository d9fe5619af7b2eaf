"""A federated run's task, from what the sites say they hold, and the coordinator's own rows to score on."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.classes import parse_classes, with_positive
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.destination import Destination
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.sites.calling import Switchboard, present
from gluetune.sites.holding import with_kind
from gluetune.sites.letters import Declared, Form
from gluetune.tasks.task import Task


def division(
    name: str, args: TrainArguments, table: TableOptions, switchboard: Switchboard, destination: Destination
) -> TaskSplits:
    """It has no training rows."""
    given = args.validation if isinstance(args.validation, str) else None
    dataset = None
    if given and (table.get("classes") or table.get("kind") == "number"):
        dataset = open_dataset(given, data_dir=args.data_dir, **with_kind(given, table))
        dataset.labelled_splits()  # Its mistakes should not have to wait for the sites.
    form = _earlier_form(destination) or _commonest_form(switchboard)
    task = _declared(form, table).task(name)
    if not form.benchmark:
        task = with_positive(task, table.get("positive"))
    if form.benchmark and args.validation != 0:
        source = given or form.benchmark
        dataset = open_dataset(source, data_dir=args.data_dir, like=task, **(table if given else {}))
    if dataset is None:
        return TaskSplits(task, Split("train", [], 0), None, [], [], [])
    if (found := Form.of(dataset.task)) != form:
        raise UsageError("other_task", f"--validation {given} has {found}, and the sites have {form}.")
    if not form.benchmark:
        task = replace(dataset.task, name=name)
    scored = _scored(dataset, task, given)
    selection = scored if args.select_on == "validation" else []
    return TaskSplits(task, Split("train", [], 0), None, selection, scored, dataset.notices, form.benchmark)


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


def _commonest_form(switchboard: Switchboard) -> Form:
    """A site with rows of another form refuses the run, and is reported then."""
    return Counter(reply.form for reply in present(switchboard).values()).most_common(1)[0][0]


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
