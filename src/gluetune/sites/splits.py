"""Build a federated run's task from what the sites hold, and load the coordinator's validation rows."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from gluetune.data.dataset import Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.classes import parse_classes, with_positive
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.pipeline.destination import Destination
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.sites.coordinator import Coordinator
from gluetune.sites.local_data import with_fixed_labels
from gluetune.sites.messages import TaskDeclaration, TaskForm


def federated_splits(
    name: str, args: TrainArguments, table: TableOptions, coordinator: Coordinator, destination: Destination
) -> TaskSplits:
    """Return the task that the sites hold, with the coordinator's validation rows and no training rows.

    Args:
        name: The task's name, unless the sites hold a benchmark.
        args: The run's arguments, whose `validation` may name the coordinator's rows.
        table: How to read those rows, and the classes or the kind of label that the sites must have.
        coordinator: Asks the sites what they hold.
        destination: If it resumes a run, that run's record is used and the sites are not asked.
    """
    validation = args.validation if isinstance(args.validation, str) else None
    dataset = None
    if validation and (table.get("classes") or table.get("kind") == "number"):
        dataset = open_dataset(validation, data_dir=args.data_dir, **with_fixed_labels(validation, table))
        dataset.labelled_splits()  # Errors in the file are raised now, before waiting for the sites.
    form = _task_form(coordinator, destination)
    task = _declare(form, table).to_task(name)
    if not form.benchmark:
        task = with_positive(task, table.get("positive"))
    elif args.validation != 0:
        source = validation or form.benchmark
        dataset = open_dataset(source, data_dir=args.data_dir, like=task, **(table if validation else {}))
    if dataset is None:
        return TaskSplits(task, Split("train", [], 0), None, [], [], [])
    if (found := TaskForm.of(dataset.task)) != form:
        raise UsageError("other_task", f"--validation {validation} has {found}, and the sites have {form}.")
    if not form.benchmark:
        task = replace(dataset.task, name=name)
    scored = dataset.labelled_splits()
    if validation is not None and len(scored) == 1:
        scored = [replace(scored[0], name="validation" if task.columns else "unofficial")]
    selection = scored if args.select_on == "validation" else []
    return TaskSplits(task, Split("train", [], 0), None, selection, scored, dataset.notices, form.benchmark)


def _task_form(coordinator: Coordinator, destination: Destination) -> TaskForm:
    """Return the form of rows that most sites hold. A site with another form will refuse the run.

    A resumed run has its form on record, so a finished one is skipped even if its sites have left.
    """
    if destination.resume and destination.out and (earlier := RunFolder(Path(destination.out))).exists():
        return TaskForm.of(earlier.read().task)
    return Counter(reply.form for reply in coordinator.present_sites().values()).most_common(1)[0][0]


def _declare(form: TaskForm, table: TableOptions) -> TaskDeclaration:
    """Combine the sites' form of rows with `--classes` and `--kind`, and refuse flags that contradict it."""
    if form.benchmark:
        return TaskDeclaration(form=form)
    if (kind := chosen_kind(table)) not in (None, form.kind):
        raise UsageError("other_task", f"--kind is {kind}, and the sites have {form}. Change one of the two.")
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
    return TaskDeclaration(form=form, classes=parse_classes(classes) if classes else ())
