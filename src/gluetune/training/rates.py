"""The default rate of a step that measures its own."""

import math
from collections.abc import Sequence

from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.recipes.recipe import Recipe
from gluetune.tasks.task import Example
from gluetune.training.build import make_step
from gluetune.training.loop import encoded, micro_batches

#: Measuring takes at most about as long as this many steps.
MEASURING_STEPS = 16
_SAMPLE = 16


def measure_rate(model: Model, recipe: Recipe, examples: Sequence[Example]) -> float:
    """On a few training rows, and whatever the run's seed. It leaves the model as it was."""
    if not examples:
        raise UsageError(
            "no_rate", f"{recipe.method} measures its rate on training rows, and none are here. Give --lr."
        )
    rows = encoded(model, examples[:: math.ceil(len(examples) / _SAMPLE)])
    batches = micro_batches(model, rows, recipe.micro_batch_size or recipe.batch_size)
    step = make_step(model, recipe.model_copy(update={"seed": 0}))
    return float(f"{step.measure_rate(model.loss, batches):.2g}")
