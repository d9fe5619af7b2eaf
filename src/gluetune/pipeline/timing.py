"""What a run spends besides its steps."""

from collections.abc import Sequence

from gluetune.core.model import Model
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.recipe import Recipe
from gluetune.training.pacing import mean_tokens
from gluetune.training.trainer import selection_steps


def tokens_predicted(model: Model, recipe: Recipe, tasks: Sequence[TaskSplits]) -> float:
    """To choose a checkpoint, and for the score."""
    return sum(
        mean_tokens(model.facing(own.task.name), split.examples) * len(split)
        for own in tasks
        for split in (*own.scored, *own.selection * len(selection_steps(recipe)))
    )
