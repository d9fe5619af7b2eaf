"""The runs that a study needs, given those that its folder already holds."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from gluetune.errors import UsageError
from gluetune.methods import registry
from gluetune.pipeline.privacy import had_other_rows
from gluetune.studies.cells import Cell
from gluetune.studies.design import Design, folder_name
from gluetune.studies.folder import Place, StudyFolder
from gluetune.studies.inputs import digest, with_paths
from gluetune.studies.orders import Order
from gluetune.studies.preflight import CellRows
from gluetune.studies.settings import TABLE_KEYS, Settings, in_words, request_of
from gluetune.tasks.metrics import headline_metrics


class _Score(NamedTuple):
    value: float | None
    #: Turned so that higher is better.
    selection_score: float


@dataclass(frozen=True, eq=False)
class Job:
    cell: Cell
    candidate: int
    seed: int
    trial: bool
    #: Changes with anything that could change the run's predictions.
    key: str
    source: "Job | None"
    #: While it waits for trials, its candidate is only a guess.
    waits_for: tuple["Job", ...]

    @property
    def settings(self) -> Settings:
        return self.cell.candidates[self.candidate]

    @property
    def chosen(self) -> Settings:
        return {key: self.settings[key] for key in self.cell.searched if key in self.settings}

    @property
    def shown(self) -> bool:
        return self.cell.reported and not self.trial and self.seed in self.cell.seeds

    def __str__(self) -> str:
        return f"{self.cell}, " + (f"trying {in_words(self.chosen)}" if self.trial else f"seed {self.seed}")


class Plan:
    def __init__(self, design: Design, rows: CellRows, folder: StudyFolder, split_version: int) -> None:
        self.split_version = split_version
        self.design, self.rows, self.folder = design, rows, folder
        self._digest = cache(digest)
        self._identity = cache(self._identify)
        self._score = cache(self._read_score)

    def jobs(self) -> list[Job]:
        """Seed by seed, so that a study which is cut short has some of every arm."""
        found: dict[str, Job] = {}

        def add(job: Job) -> Job:
            return found.setdefault(job.key, job)

        @cache
        def trials(cell: Cell) -> list[Job]:
            numbers = range(len(cell.candidates)) if cell.searched else ()
            return [add(job_of(cell, number, cell.seeds[0], trial=True)) for number in numbers]

        @cache
        def final(cell: Cell, seed: int) -> Job:
            open_trials = tuple(trial for trial in trials(cell) if not self.is_done(trial))
            best = None if open_trials else self.winner(trials(cell))
            # If every trial diverged, there is nothing to go on with.
            waits_for = open_trials or (() if best else tuple(trials(cell)))
            return add(job_of(cell, best.candidate if best else 0, seed, waits_for=waits_for))

        def job_of(
            cell: Cell, candidate: int, seed: int, *, trial: bool = False, waits_for: tuple[Job, ...] = ()
        ) -> Job:
            source = final(cell.source, seed) if cell.source else None
            if source and not self.is_done(source):
                waits_for += (source,)
            role = "trial" if trial else "searched" if cell.searched else "run"
            content = json.dumps([self._identity(cell, candidate), seed, role, source and source.key])
            words = [folder_name(cell.arm), folder_name(cell.entry.name), "trial" if trial else str(seed)]
            key = "-".join([*words, hashlib.sha256(content.encode()).hexdigest()[:16]])
            return Job(cell, candidate, seed, trial, key, source, waits_for)

        reported = [cell for cell in self.design.cells if cell.reported]
        for turn in range(max(len(cell.seeds) for cell in reported)):
            for cell in (cell for cell in reported if turn < len(cell.seeds)):
                final(cell, cell.seeds[turn])
        return list(found.values())

    def is_done(self, job: Job) -> bool:
        """A trial that diverged has answered its question. Any other failure is tried again."""
        if job.waits_for or (record := self.folder.record(job.key)) is None:
            return False
        return record.status == "finished" or (
            job.trial and record.error is not None and record.error.code == "non_finite"
        )

    def check_private_rows(self) -> None:
        """Refuse to reuse a private run whose rows have changed, which its key may not show."""
        for job in self.jobs():
            record, rows = self.folder.record(job.key), self.rows[job.cell][0]
            if record and rows.private and had_other_rows(record, *rows.private):
                raise UsageError(
                    "other_run",
                    f"The private rows of {rows.task.name} have changed since this study trained {job}. "
                    "Training again spends more privacy, so restore them, or give a new --out.",
                )

    def winner(self, trials: list[Job]) -> Job | None:
        """Of equals, the first."""
        selection_score = {
            trial: score.selection_score for trial in trials if (score := self._finished_score(trial))
        }
        return max(selection_score, key=selection_score.__getitem__) if selection_score else None

    def score(self, job: Job) -> float | None:
        return score.value if (score := self._finished_score(job)) else None

    def _finished_score(self, job: Job) -> _Score | None:
        record = self.folder.record(job.key) if self.is_done(job) else None
        return self._score(job.key, job.settings.get("metric")) if record and not record.error else None

    def _read_score(self, key: str, metric: str | None) -> _Score:
        scores, turned = [], []
        for record in (own.read() for own in self.folder.run(key).by_task()):
            if record.result is None or (score := record.result.score) is None:
                return _Score(None, -math.inf)
            scores.append(score)
            turned.append(score if headline_metrics(record.task, metric)[0].higher_is_better else -score)
        return _Score(mean(scores), mean(turned))

    def order(self, job: Job) -> Order:
        settings = job.settings | {"seed": job.seed}
        if job.source:
            settings["init_from"] = self.folder.run(job.source.key).path
        tasks, out, rows = job.cell.entry.tasks, self.folder.run(job.key).path, self.rows[job.cell]
        if not job.trial:
            return Order(tasks, settings, out, split_version=self.split_version)
        return Order(
            tasks,
            settings,
            out,
            min(own.held_share for own in rows),
            rows[0].carved,
            split_version=self.split_version,
        )

    def arrange(self, jobs: list[Job]) -> None:
        self.folder.arrange({job.key: _place(job) for job in jobs if job.shown and self.is_done(job)})

    def _identify(self, cell: Cell, candidate: int) -> str:
        """Files count by their contents, so a study may move, and an edited file is noticed."""
        settings = cell.candidates[candidate]
        pieces = registry.parse(settings.get("method"))
        plugged = any(spec.name not in registry.BUILT_IN for spec in pieces)
        # The rows' fingerprints stand for the files that they came from.
        left_out = {*TABLE_KEYS, "data_dir", "validation", *(() if plugged else ["plugin"])}
        contents = with_paths(
            {key: own for key, own in settings.items() if key not in left_out}, self._digest
        )
        rows = [
            [own.task.kind, own.task.classes, own.task.columns.get("group"), own.fingerprints]
            for own in self.rows[cell]
        ]
        if "positive" in settings:  # Only then, so that the keys of stored studies stay as they are.
            rows.append([settings["positive"]])
        request = request_of(contents)[0]
        return json.dumps([cell.arm, request.identity(), request.plugin, rows], sort_keys=True)


def _place(job: Job) -> Place:
    cell = job.cell
    return Place(
        Path(folder_name(cell.arm), folder_name(cell.entry.name), f"seed-{job.seed}"),
        cell.arm,
        bool(cell.searched),
    )
