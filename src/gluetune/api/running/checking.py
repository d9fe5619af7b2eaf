"""What is wrong with a request whatever its rows and its model are."""

from collections.abc import Sequence
from typing import Any

from gluetune.api.running import private
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.methods import catalog, plan
from gluetune.recipes.request import Request
from gluetune.recipes.resolve import traits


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
