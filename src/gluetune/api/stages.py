"""The runs that a staged method starts from."""

from collections.abc import Sequence

from gluetune.api.rows import Division
from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import UsageError
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Request
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Protocol


def run_stages(
    request: Request,
    recipe: Recipe,
    pretrained: Pretrained | None,
    tasks: Sequence[Division],
    protocol: Protocol,
) -> Sequence[RunFolder]:
    if request.source:
        raise UsageError("unused_option", f"{recipe.method} learns from no sources. Drop --source.")
    return ()
