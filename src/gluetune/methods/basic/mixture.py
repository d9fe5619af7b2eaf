"""The feed of several tasks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from gluetune.core.batch import Indices
from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.methods.basic import MixtureOptions
from gluetune.tasks.task import Example


def mixture(options: MixtureOptions, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Each task is an endless stream of its shuffled rows, and each step draws which streams it reads."""
    by_task = defaultdict(list)
    for example in examples:
        by_task[example.task].append(example)
    tasks = list(by_task.values())
    chances = task_chances(options, [len(rows) for rows in tasks])

    @cache
    def positions(steps: int) -> Indices:
        """[steps + 1, tasks], how far each stream has been read before each step."""
        draws = np.random.default_rng(derive(seed, "tasks"))
        counts = [_counts(options, chances, batch_size, draws) for _ in range(steps)]
        return np.cumsum([np.zeros(len(tasks), np.int64), *counts], axis=0)

    @lru_cache(maxsize=2 * len(tasks))
    def order(task: int, epoch: int) -> Indices:
        return np.random.default_rng(derive(seed, "order", task, epoch)).permutation(len(tasks[task]))

    def feed(clock: Clock) -> list[Example]:
        starts, ends = positions(clock.total)[clock.step : clock.step + 2].tolist()
        return [
            rows[order(task, at // len(rows))[at % len(rows)]]
            for task, rows in enumerate(tasks)
            for at in range(starts[task], ends[task])
        ]

    return feed


def task_chances(options: MixtureOptions, sizes: Sequence[int]) -> list[float]:
    power = {"size": 1.0, "even": 0.0, "temperature": 1 / options.temperature}[options.sampling]
    weights = np.minimum(sizes, options.cap) ** power
    return (weights / weights.sum()).tolist()


def _counts(options: MixtureOptions, chances: list[float], rows: int, draws: np.random.Generator) -> Indices:
    if options.batches == "mixed":
        return draws.multinomial(rows, chances)
    parts = draws.integers(min(2, len(chances)), len(chances) + 1) if options.batches == "several" else 1
    drawn = draws.choice(len(chances), parts, p=chances)
    return np.bincount(drawn[np.arange(rows) % parts], minlength=len(chances))
