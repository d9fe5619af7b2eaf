"""What is wrong with a request whatever its rows and its model are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gluetune.api.running import private
from gluetune.api.running.rows import Division
from gluetune.data.tables.options import TableOptions, flag
from gluetune.data.units import classes_of
from gluetune.errors import UsageError
from gluetune.messages import first_few
from gluetune.methods import catalog, plan
from gluetune.recipes.request import Request
from gluetune.recipes.resolve import traits
from gluetune.runs.folder import RunFolder


def check_request(
    request: Request, sources: Sequence[Any], table: TableOptions, *, federated: bool = False
) -> bool:
    """Also settles the spelling of `request.method`. Returns whether the method takes steps."""
    catalog.load_plugins(request.plugin)
    if request.teacher and not request.method:
        request.method = "distill"
    if request.automatic and (len(sources) > 1 or federated):
        request.method = "lora" if federated else "full"
    named = catalog.parse(request.method)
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


def check_no_class_is_dropped(request: Request, tasks: Sequence[Division], *, declared: bool) -> None:
    """Refuse to continue a classifier on a table that lacks some of its classes, which it would forget.

    A table most of whose classes are new to the earlier run is another task, and is free to have its own.
    Where the classes are `declared`, those that are left out of the list are dropped on purpose.
    """
    if request.init_from is None or request.epsilon:  # A private run may not say which classes occur.
        return
    earlier = RunFolder(Path(request.init_from)).read_single("--init-from")
    known_tasks = {learned.task.name: learned.task for learned in earlier.learned}
    for rows in tasks:
        task, known = rows.task, known_tasks.get(rows.task.name, earlier.task)
        present = {name.casefold() for row in rows.learned for name in classes_of(task, row)}
        dropped = [name for name in known.classes if name.casefold() not in present]
        kept = len(known.classes) - len(dropped)
        if declared:
            dropped = [name for name in dropped if name.casefold() in map(str.casefold, task.classes)]
        if task.columns and known.columns and dropped and kept and 2 * kept >= len(present):
            raise UsageError(
                "missing_classes",
                f"{request.init_from} knows {len(known.classes):,} classes, and {task.name} has no training "
                f"rows for {len(dropped):,} of them ({first_few(dropped)}), so the model would forget those. "
                "Train on the old and the new rows together or, to drop classes on purpose, give --classes "
                "without them.",
            )
