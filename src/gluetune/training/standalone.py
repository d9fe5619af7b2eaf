"""Building and loading the models that need no torch."""

from gluetune.core.estimator import Standalone
from gluetune.methods import compose, registry
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training.pieces import pieces, recipe_of


def is_standalone(record: Record) -> bool:
    """Return whether a stored run's readout is the whole model."""
    readouts = record.recipe.get("pieces", {}).get("readout", ())
    return compose.is_standalone(spec for name, spec in registry.BUILT_IN.items() if name in readouts)


def build_standalone(recipe: Recipe, task: Task) -> Standalone:
    """Return the unfitted model of a recipe whose readout has the trait `own_backbone`."""
    ((spec, options),) = pieces(recipe, "readout")
    compose.refuse_plugin_parts(spec, recipe.names("part"))
    return spec.make(options, task)


def load_standalone(folder: RunFolder, record: Record) -> tuple[Standalone, Recipe]:
    """Load a finished run for which `is_standalone` holds."""
    recipe = recipe_of(folder, record)
    model = build_standalone(recipe, record.task)
    model.load(folder.weights)
    return model, recipe
