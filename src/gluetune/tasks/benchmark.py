"""The types that declare published benchmarks and their suites."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gluetune.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A published task, with the location and size of its data, its citation and its licence."""

    #: The makers' spelling, such as `SST-2`.
    title: str
    summary: str
    task: Task
    #: Where the official files are, inside a data folder.
    folder: str
    hub_repo: str
    hub_config: str
    #: The official number of examples in each split, by the hub's split names.
    sizes: Mapping[str, int]
    scored: tuple[str, ...] = ("validation",)
    citation: str
    licence: str
    #: People's headline score on the hidden test split, where the suite's authors measured it.
    human: float | None = None

    @property
    def name(self) -> str:
        return self.task.name


@dataclass(frozen=True)
class Suite:
    """A set of benchmarks with one overall score, such as GLUE."""

    name: str
    #: The suite's score is the plain mean of these benchmarks' headline scores.
    benchmarks: tuple[Benchmark, ...]
    #: Test-only sets, which are reported beside that score and left out of it.
    diagnostics: tuple[Benchmark, ...]


def sizes(train: int, validation: int, test: int) -> dict[str, int]:
    """Return the row counts of the three usual splits, by split name."""
    return {"train": train, "validation": validation, "test": test}


def suite_benchmark(*, title: str, task: Task, folder: str | None = None, **details: Any) -> Benchmark:
    """Declare a benchmark of GLUE or SuperGLUE, whose data's place follows from its name and title.

    The task `glue/sst2`, titled `SST-2`, has the hub configuration `sst2` and the folder `glue/SST-2`.
    """
    suite, _, config = task.name.partition("/")
    return Benchmark(
        title=title, task=task, folder=folder or f"{suite}/{title}", hub_config=config, **details
    )
