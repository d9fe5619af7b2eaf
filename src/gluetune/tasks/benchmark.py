"""What a published task has besides its `Task`: where its rows are, and whom to credit."""

from collections.abc import Mapping
from dataclasses import dataclass

from gluetune.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Benchmark:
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
    name: str
    #: The suite's score is the plain mean of these benchmarks' headline scores.
    benchmarks: tuple[Benchmark, ...]
    #: Test-only sets, which are reported beside that score and left out of it.
    diagnostics: tuple[Benchmark, ...]


def sizes(train: int, validation: int, test: int) -> dict[str, int]:
    return {"train": train, "validation": validation, "test": test}
