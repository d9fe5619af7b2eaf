"""One row of the table, and the rows that ship with the package."""

import csv
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel

from gluetune.analysis.intervals import Interval

Verdict = Literal["higher", "lower", "inside noise", "noise unknown", "not comparable"]

#: Both benchmarks hold the same validation rows, so a score on one stands beside scores on the other.
_FILED_UNDER = {"superglue/rte": "glue/rte", "sst/binary": "glue/sst2"}
#: The splits that the other benchmark does not share.
_OWN_SPLITS = {("sst/binary", "test"): "sst-test"}


class Entry(BaseModel):
    kind: Literal["published", "human", "run"] = "published"
    task: str
    method: str
    family: str | None = None
    backbone: str | None = None
    epsilon: float | None = None
    setting: str | None = None
    year: int | None = None
    metric: str
    score: float
    interval: Interval | None = None
    #: The rows that were scored as far as is known, whatever the board calls them.
    split: str
    split_confirmed: bool = True
    #: The best and the worst rank that noise leaves open, among the listed scores on the same rows.
    ranks: tuple[int, int] | None = None
    #: This and the next three set the row against the user's first run of the task.
    comparable: bool | None = None
    gap: float | None = None
    verdict: Verdict | None = None
    differences: list[str] = []
    caveat: str | None = None
    board: str | None = None
    paper: str | None = None
    paper_link: str | None = None
    method_link: str | None = None
    code_link: str | None = None
    command: str | None = None
    #: Why a published row has no command.
    reason: str | None = None
    #: The folder of a user's run.
    run: str | None = None

    @property
    def scale(self) -> tuple[str, str, str]:
        """Scores can be set side by side only if they share this."""
        return self.task, self.split, self.metric

    @property
    def federated(self) -> bool:
        return (self.setting or "").startswith("federated")


def filed_under(task: str) -> str:
    return _FILED_UNDER.get(task, task)


def filed_split(task: str, split: str) -> str:
    return _OWN_SPLITS.get((task, split), split)


def published_entries() -> list[Entry]:
    with files(__package__).joinpath("results.csv").open(encoding="utf-8") as file:
        return [_entry({name: cell for name, cell in row.items() if cell}) for row in csv.DictReader(file)]


def _entry(cells: dict[str, str]) -> Entry:
    obstacle = cells.pop("obstacle", None)
    if "command" not in cells:
        cells["reason"] = (
            f"It cannot be rerun, because {obstacle}." if obstacle else "gluetune does not have this method."
        )
    return Entry.model_validate(cells)
