"""The default batch samplers, for one task and for several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from gluetune.core.batch import Indices
from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.methods.basic import MixtureOptions
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example


def shuffled(_: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a sampler that gives every row once per epoch, in a new order each time."""
    steps_per_epoch = math.ceil(len(examples) / batch_size)

    @lru_cache(maxsize=1)
    def order(epoch: int) -> Indices:
        return np.random.default_rng(derive(seed, "order", epoch)).permutation(len(examples))

    def sample(clock: Clock) -> list[Example]:
        epoch, step = divmod(clock.step, steps_per_epoch)
        return [examples[row] for row in order(epoch)[step * batch_size :][:batch_size]]

    return sample


def mixture(options: MixtureOptions, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a sampler that draws tasks for each step, and reads on in each one's endlessly shuffled rows."""
    by_task = defaultdict(list)
    for example in examples:
        by_task[example.task].append(example)
    tasks = list(by_task.values())
    probabilities = task_probabilities(options, [len(rows) for rows in tasks])

    @cache
    def positions(steps: int) -> Indices:
        """Return how many rows of each task have been read before each step, `[steps + 1, tasks]`."""
        rng = np.random.default_rng(derive(seed, "tasks"))
        counts = [_rows_per_task(options, probabilities, batch_size, rng) for _ in range(steps)]
        return np.cumsum([np.zeros(len(tasks), np.int64), *counts], axis=0)

    @lru_cache(maxsize=2 * len(tasks))
    def order(task: int, epoch: int) -> Indices:
        return np.random.default_rng(derive(seed, "order", task, epoch)).permutation(len(tasks[task]))

    def sample(clock: Clock) -> list[Example]:
        starts, ends = positions(clock.total)[clock.step : clock.step + 2].tolist()
        return [
            rows[order(task, at // len(rows))[at % len(rows)]]
            for task, rows in enumerate(tasks)
            for at in range(starts[task], ends[task])
        ]

    return sample


def task_probabilities(options: MixtureOptions, sizes: Sequence[int]) -> list[float]:
    """Return the probability of sampling each task, given how many rows each has."""
    power = {"size": 1.0, "even": 0.0, "temperature": 1 / options.temperature}[options.sampling]
    weights = np.minimum(sizes, options.cap) ** power
    return (weights / weights.sum()).tolist()


def _rows_per_task(
    options: MixtureOptions, probabilities: list[float], rows: int, rng: np.random.Generator
) -> Indices:
    """Draw how many of one step's `rows` come from each task, `[tasks]`."""
    if options.batches == "mixed":
        return rng.multinomial(rows, probabilities)
    tasks = (
        rng.integers(min(2, len(probabilities)), len(probabilities) + 1)
        if options.batches == "several"
        else 1
    )
    drawn = rng.choice(len(probabilities), tasks, p=probabilities)
    return np.bincount(drawn[np.arange(rows) % tasks], minlength=len(probabilities))
