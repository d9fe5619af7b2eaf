"""`study`: check the file, do the runs that are missing, and compare the arms."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gluetune
from gluetune.analysis.formats import duration
from gluetune.errors import UsageError
from gluetune.messages import Notice, log
from gluetune.recipes.arguments import PathLike
from gluetune.runs.folder import RUNS
from gluetune.runs.record import SPLIT_VERSION
from gluetune.studies.cells import is_private
from gluetune.studies.design import Design, read_design
from gluetune.studies.devices import on_devices, parse_devices
from gluetune.studies.estimate import estimate
from gluetune.studies.folder import StudyFolder, split_version_of
from gluetune.studies.inputs import with_paths
from gluetune.studies.orders import Pool
from gluetune.studies.plan import Job, Plan
from gluetune.studies.preflight import read_rows

if TYPE_CHECKING:
    from gluetune.api.compare import Comparison

_TABLES = ("comparison.html", "comparison.md", "comparison.tex", "comparison.csv")


@dataclass(frozen=True)
class StudyRun:
    arm: str
    task: str
    seed: int
    #: The values of the keys that were searched.
    settings: dict[str, Any]
    #: A trial's is on held-out training rows.
    score: float | None
    run: str | None
    #: It was there before this call.
    reused: bool
    error: Notice | None


@dataclass(frozen=True)
class Study:
    """The attributes are the keys of the command's JSON."""

    out: str | None = None
    runs: list[StudyRun] = field(default_factory=list)
    trials: list[StudyRun] = field(default_factory=list)
    #: Runs on a task that `init_from` names and `tasks` does not.
    warm_starts: list[StudyRun] = field(default_factory=list)
    estimated_seconds: float | None = None
    comparison: "Comparison | None" = None
    #: The tasks and models that `prepare` has made ready.
    prepared: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[StudyRun]:
        return [run for run in self.runs if run.error]

    def to_json(self) -> dict[str, Any]:
        lists = {name: list(map(asdict, getattr(self, name))) for name in ("runs", "trials", "warm_starts")}
        return vars(self) | lists | {"comparison": self.comparison.to_json() if self.comparison else None}


def study(
    file: PathLike,
    *,
    out: PathLike | None = None,
    devices: str | Sequence[str | int] | None = None,
    ray: str | None = None,
    prepare: bool = False,
) -> Study:
    """Train every arm of the study in `file` on every task with every seed, and compare the arms.

    Runs that `out` already holds are kept. A run that fails stops no other, and is listed in `failed`.
    With `prepare`, the data and the models are only checked and downloaded.
    """
    if devices is not None and ray is not None:
        raise UsageError("bad_option", "--devices is for this machine and --ray for a cluster. Give one.")
    design = read_design(Path(file).expanduser())
    if prepare:
        return _prepare(design)
    somewhere = _pool(design, devices, ray)
    out = RUNS / design.file.stem if out is None else Path(out)
    split_version = split_version_of(out)
    rows = read_rows(design, split_version)
    with StudyFolder.claimed(out) as folder:
        plan = Plan(design, rows, folder, split_version)
        plan.check_private_rows()
        with somewhere as pool:
            seconds = estimate(plan, pool)
            errors = _do_missing(plan, pool)
        jobs = plan.jobs()
        runs = [_describe(plan, job, errors) for job in jobs if job.shown]
        return Study(
            str(out),
            runs,
            [_describe(plan, job, errors) for job in jobs if job.trial],
            [_describe(plan, job, errors) for job in jobs if not job.trial and not job.shown],
            seconds,
            _compare(design, out, {run.arm for run in runs if run.run}),
        )


def _prepare(design: Design) -> Study:
    from gluetune.studies.downloads import download_models

    read_rows(design, SPLIT_VERSION)
    tasks = dict.fromkeys(str(task) for cell in design.cells for task in cell.entry.tasks)
    return Study(prepared=[*tasks, *download_models(design)])


def _pool(
    design: Design, devices: str | Sequence[str | int] | None, ray: str | None
) -> AbstractContextManager[Pool]:
    if ray is None:
        return on_devices([None] if devices is None else parse_devices(devices))
    from gluetune.studies.cluster import on_cluster

    if any(is_private(cell.candidates[0]) for cell in design.cells):
        log.warning("A private run counts in the ledger of the node that trains it, not in this machine's.")
    return on_cluster(ray)


def _do_missing(plan: Plan, pool: Pool) -> dict[str, Notice | None]:
    """By key, how each run that was tried ended."""
    running: dict[Path, Job] = {}
    ended: dict[str, Notice | None] = {}
    while True:
        jobs = plan.jobs()
        plan.arrange(jobs)
        missing = [job for job in jobs if not plan.is_done(job) and job.key not in ended]
        for job in (job for job in missing if not job.waits_for):
            if (order := plan.order(job)).out not in running:
                running[order.out] = job
                pool.submit(order)
        if not running:
            return ended
        order, outcome = pool.wait()
        job = running.pop(order.out)
        ended[job.key] = outcome.error
        plan.folder.reread(job.key)
        count = f"[{len(jobs) - len(missing) + 1}/{len(jobs)}]"
        if outcome.error:
            log.warning("%s %s failed. %s", count, job, outcome.error.message)
        else:
            score = plan.score(job)
            figure = "no score" if score is None else f"{score:.2f}"
            log.info("%s %s: %s, in %s.", count, job, figure, duration(outcome.seconds))


def _describe(plan: Plan, job: Job, errors: dict[str, Notice | None]) -> StudyRun:
    record = plan.folder.record(job.key)
    error = errors.get(job.key) or (record.error if record else None)
    if job.waits_for:
        error = Notice("not_started", f"It needs a run that failed: {job.waits_for[0]}.")
    return StudyRun(
        arm=job.cell.arm,
        task=job.cell.entry.name,
        seed=job.seed,
        settings={} if job.waits_for and not job.trial else with_paths(job.chosen, str),
        score=plan.score(job),
        run=None if error else str(plan.folder.run(job.key).path),
        reused=plan.is_done(job) and job.key not in errors,
        error=error,
    )


def _compare(design: Design, out: Path, arms: set[str]) -> "Comparison | None":
    files = [out / name for name in _TABLES]
    for file in files:
        file.unlink(missing_ok=True)  # It may show runs that have since been stored.
    baseline = design.baseline if design.baseline in arms else None
    return gluetune.compare(out, baseline=baseline, out=files) if arms else None
