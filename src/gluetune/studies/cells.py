"""One arm on one task: what its runs are given, once the tables above it have had their say."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from gluetune.data.benchmarks import DATA_VARIABLE
from gluetune.errors import UsageError
from gluetune.methods import compose, registry
from gluetune.pipeline.validate import validate_arguments
from gluetune.recipes.config import LENGTHS
from gluetune.recipes.resolve import traits
from gluetune.recipes.spec import Spec
from gluetune.studies.settings import TABLE_KEYS, Choices, Settings, request_of, sources
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics

_FOR_STEPS = {*LENGTHS, "lr", "select_on"}
_MOST_CANDIDATES = 1000


@dataclass(frozen=True)
class Entry:
    """An item of `tasks`. Several tasks are one joint run."""

    name: str
    tasks: tuple[str | Path, ...]

    @property
    def benchmarks(self) -> list[str]:
        return [task for task in self.tasks if isinstance(task, str) and task in BENCHMARKS]


@dataclass(frozen=True, eq=False)
class Cell:
    arm: str
    entry: Entry
    seeds: tuple[int, ...]
    #: Each set of settings that the search tries. Without a search there is one.
    candidates: tuple[Settings, ...]
    searched: tuple[str, ...]
    #: The same arm on the task that each run starts from.
    source: "Cell | None"
    #: False if it is trained only for others to start from.
    reported: bool

    def __str__(self) -> str:
        return f"{self.arm} on {self.entry.name}"


def merged(tables: Sequence[Settings]) -> Settings:
    """Later tables win, and any one way of giving a run's length replaces the others."""
    settings: Settings = {}
    for table in tables:
        replaced = LENGTHS if table.keys() & LENGTHS else ()
        settings = {key: value for key, value in settings.items() if key not in replaced} | table
    return settings


def candidates(settings: Settings, shared: set[str], entry: Entry) -> tuple[Settings, ...]:
    """Every combination to try, checked. The `shared` keys pass by those that have no use for them."""
    grid = {key: values for key, values in settings.items() if isinstance(values, Choices)}
    if (size := math.prod(map(len, grid.values()))) > _MOST_CANDIDATES:
        raise UsageError(
            "bad_study", f"The search has {size:,} combinations. Keep it to {_MOST_CANDIDATES:,}."
        )
    found: list[Settings] = []
    for values in product(*grid.values()):
        candidate = _fitted(settings | dict(zip(grid, values, strict=True)), shared, entry)
        if candidate not in found:
            _check(candidate, entry)
            found.append(candidate)
    if len(found) > 1 and any(map(is_private, found)):
        raise UsageError(
            "bad_study",
            "Each trial of a search would spend privacy that the reported epsilon leaves out. "
            "Search on public rows, and give this arm fixed settings.",
        )
    return tuple(found)


def is_private(settings: Settings) -> bool:
    return "epsilon" in settings


def takes_steps(settings: Settings) -> bool:
    return compose.step_of(_pieces(settings)).steps != 0


def has_stages(settings: Settings) -> bool:
    return any(spec.stages for spec in _pieces(settings))


def _pieces(settings: Settings, tasks: int = 1) -> list[Spec]:
    request = request_of(settings)[0]
    request.model = request.model or compose.implied_model(request)
    return compose.completed(compose.requested(request, tasks=tasks))


def _fitted(settings: Settings, shared: set[str], entry: Entry) -> Settings:
    idle = _idle(settings, len(entry.tasks)) if "method" in settings else set()
    if own := sorted(idle - shared):
        raise UsageError(
            "bad_study", f"{settings['method']} has no use for {' or '.join(own)}. Leave it out of this arm."
        )
    if not entry.benchmarks and not any(map(find_benchmark, sources(settings))):
        idle.add("data_dir")
    elif folder := os.environ.get(DATA_VARIABLE):
        settings = {"data_dir": Path(folder).expanduser().resolve()} | settings
    if len(entry.benchmarks) == len(entry.tasks):
        idle |= TABLE_KEYS
    return {key: value for key, value in settings.items() if key not in idle}


def _idle(settings: Settings, tasks: int) -> set[str]:
    pieces = _pieces(settings, tasks)
    # Which readout, shortcuts and preferred pieces a run has is known only once its model is.
    absent = {
        name for name, spec in registry.every_spec().items() if spec.slot not in ("readout", "shortcut")
    }
    absent -= {name for spec in pieces for name in (spec.name, *spec.prefers)}
    idle = {key for key in settings if key.rpartition(".")[0] in absent}
    if not takes_steps(settings):
        idle |= _FOR_STEPS
    if not is_private(settings):
        idle |= {"delta", "public_start"}
    if "learns_from_teacher" not in traits(pieces):
        idle.add("teacher")
    if "own_backbone" in traits(pieces):
        idle.add("model")
    return idle & settings.keys()


def _check(settings: Settings, entry: Entry) -> None:
    request, table = request_of(settings)
    validate_arguments(request, entry.tasks, table)
    for name in entry.benchmarks:
        headline_metrics(BENCHMARKS[name].task, request.metric)
