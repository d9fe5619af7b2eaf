"""How many steps fit in a time limit."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gluetune.core.inference import infer
from gluetune.core.model import Model
from gluetune.core.passes import Clock
from gluetune.recipes.recipe import Recipe
from gluetune.tasks.task import Example
from gluetune.training.assembly import make_feed, make_step
from gluetune.training.loop import encoded, fit

#: How much of a time limit to plan for. A pace measured on a few steps is rough, and saving takes time too.
PLANNED_SHARE = 0.92
_SAMPLE = 256
_MOST_TRIALS = 8
_TRIAL_SHARE = 0.03


class Pace(NamedTuple):
    seconds_per_step: float
    seconds_per_token_predicted: float


def mean_tokens(model: Model, examples: Sequence[Example]) -> float:
    sample = examples[:: max(1, len(examples) // _SAMPLE)]
    return fmean(row.tokens for row in encoded(model, sample)) if sample else 0.0


def measure_pace(model: Model, recipe: Recipe, examples: Sequence[Example], seconds: float) -> Pace:
    """Time a few steps at rate 0, in a small share of `seconds`. They leave the model as it was."""
    step = make_step(model, recipe.model_copy(update={"lr": 0.0}))
    feed = make_feed(recipe, examples)
    clocks = [Clock(index, recipe.steps + _MOST_TRIALS, _SAMPLE) for index in range(_MOST_TRIALS)]
    kept = [tensor for part in model.parts.values() for tensor in (*part.state().values(), *part.buffers())]
    state = [(tensor, tensor.clone()) for tensor in kept]
    trials = []
    began = last = time.monotonic()
    for stepped in fit(model, feed, step, clocks, recipe.micro_batch_size):
        now = time.monotonic()
        trials.append((now - last, stepped.tokens))
        last = now
        if len(trials) > 1 and now - began > _TRIAL_SHARE * seconds:
            break
    for tensor, value in state:
        tensor.copy_(value)
    # The first step also pays for allocation.
    spent, tokens = map(sum, zip(*trials[1:], strict=True))
    fed = [
        example
        for step in range(_SAMPLE // recipe.batch_size + 1)
        for example in feed(Clock(step, _SAMPLE + 1))
    ]
    per_step = spent / tokens * mean_tokens(model, fed) * min(recipe.batch_size, len(examples))
    sample = [example for example in examples[: recipe.batch_size] if example.task == examples[0].task]
    began = time.monotonic()
    infer(model, sample, recipe.micro_batch_size)
    return Pace(per_step, (time.monotonic() - began) / (mean_tokens(model, sample) * len(sample)))
