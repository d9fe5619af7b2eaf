"""From a checked request to a finished run: find the folder, and start, continue or skip the run in it."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gluetune.api.results import describe_rows
from gluetune.api.run import Run
from gluetune.data.tables.options import flag
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import plugins
from gluetune.pipeline import privacy
from gluetune.pipeline.privacy import NO_FINGERPRINT
from gluetune.pipeline.splits import TaskSplits
from gluetune.recipes.arguments import PathLike, TrainArguments
from gluetune.runs.folder import RUNS, RunFolder
from gluetune.runs.record import SPLIT_VERSION, Record, TaskRecord

if TYPE_CHECKING:
    from gluetune.training.fedavg.rounds import Clients

_REMEDY = "--resume or --overwrite"


@dataclass(frozen=True)
class Destination:
    out: PathLike | None = None
    resume: bool = False
    overwrite: bool = False

    def check(self, args: TrainArguments) -> None:
        if self.resume and self.overwrite:
            raise UsageError(
                "bad_option", "--resume keeps a run and --overwrite replaces it. Give one of them."
            )
        if self.out is not None:
            folder = RunFolder(Path(self.out))
            folder.check_free(overwrite=self.resume or self.overwrite, remedy=_REMEDY)
            for earlier in filter(None, [args.init_from, *args.teacher, *args.source]):
                folder.check_is_not(earlier)

    def split_version(self, args: TrainArguments) -> int:
        """Return how to cut the validation split. A resumed run keeps the rows that it was started with."""
        if not self.resume:
            return SPLIT_VERSION
        folders = (
            _recent_runs() if self.out is None else [(out := RunFolder(Path(self.out))).replacement, out]
        )
        for folder in folders:
            with suppress(UsageError):
                if (earlier := folder.read()).request == args.identity():
                    return earlier.split_version
        return SPLIT_VERSION

    def folder(self, record: Record, tasks: Sequence[TaskSplits]) -> RunFolder:
        if self.out is not None:
            return RunFolder(Path(self.out))
        for folder in _recent_runs() if self.resume else ():
            with suppress(UsageError):
                if not _difference(folder, record, tasks):
                    return folder
        return RunFolder.fresh(record.task.name, record.request.get("method", ""))


def _recent_runs() -> list[RunFolder]:
    return [RunFolder(file.parent) for file in sorted(RUNS.glob("*/run.json"), key=os.path.getmtime)[::-1]]


def start(
    args: TrainArguments,
    tasks: Sequence[TaskSplits],
    destination: Destination,
    started: float,
    *,
    cohort: "Clients | None" = None,
    leads: bool = False,
    split_version: int = SPLIT_VERSION,
) -> Run:
    """`started` is when the command began, by `time.monotonic`. The rest is as in `Fitting`."""
    first, *further = (_learned(own, tasks) for own in tasks)
    record = Record(
        command="train",
        status="running",
        request=args.identity(),
        further_tasks=further,
        split_version=split_version,
        **dict(first),
    )
    folder = destination.folder(record, tasks)
    with folder.claimed():
        folder.check_free(overwrite=destination.resume or destination.overwrite, remedy=_REMEDY)
        earlier = _run_to_resume(folder, record, tasks) if destination.resume else None
        resumed_from_step, samples = 0, None
        with nullcontext(folder) if earlier == folder else folder.rewritten(resume=bool(earlier)) as target:
            stored = earlier.read() if earlier else None
            # The automatic choice has no checkpoint, so unless it has finished it starts again.
            if stored and (stored.status == "finished" or not args.automatic):
                record = stored
                # A run of the first release goes on with the second class as its positive one.
                for rows, learned in zip(tasks, stored.learned, strict=True):
                    rows.task = replace(rows.task, positive=learned.task.positive)
            if record.status == "finished":
                log.info("%s is already finished.", folder.path)
            else:
                from gluetune.pipeline.automl.run import Automatic
                from gluetune.pipeline.run import Fitting
                from gluetune.pipeline.scoring import complete

                arguments = (args, tasks, target, started)
                job = Automatic(*arguments) if args.automatic else Fitting(*arguments, cohort, leads)
                resumed_from_step, samples = complete(job, record)
    run = Run.opened(folder, record, args, resumed_from_step=resumed_from_step)
    run._samples = samples or []
    return run


def _run_to_resume(folder: RunFolder, record: Record, tasks: Sequence[TaskSplits]) -> RunFolder | None:
    """Return the folder's run, or the unfinished one that is to replace it, whichever the request is for."""
    if folder.replacement.exists() and not _difference(folder.replacement, record, tasks):
        return folder.replacement
    if not folder.exists():
        return None
    if difference := _difference(folder, record, tasks):
        raise UsageError(
            "other_run",
            f"{folder.path} was started with {difference}. Repeat its command, or use --overwrite.",
        )
    return folder


def _learned(rows: TaskSplits, tasks: Sequence[TaskSplits]) -> TaskRecord:
    learned = TaskRecord(
        task=rows.task,
        source=rows.address,
        data=describe_rows(rows.splits),
        leak=rows.leak,
        warnings=rows.notices,
    )
    learned.protocol.joint_with = [own.task.name for own in tasks if own is not rows]
    if rows.ledger:
        learned.data["train"].fingerprint = NO_FINGERPRINT
    return learned


def _difference(folder: RunFolder, record: Record, tasks: Sequence[TaskSplits]) -> str | None:
    """Return what the run in `folder` was started with that the new `record` is not, if anything."""
    earlier = folder.read()
    if earlier.command != record.command:
        return f"`gluetune {earlier.command}`"
    for key in sorted(earlier.request.keys() | record.request.keys()):
        if (value := earlier.request.get(key)) != record.request.get(key):
            name = "--set" if key == "options" else flag(key)
            return f"no {name}" if value is None else f"{name} {value}"
    for before, wanted in zip(earlier.learned, record.learned, strict=False):
        if before.task.positive not in (None, wanted.task.positive) and before.data == wanted.data:
            return f"--positive {before.task.positive}"
    then, now = ([(own.data, own.task.classes) for own in each.learned] for each in (earlier, record))
    if then != now:
        return "other rows"
    if (ledger := tasks[0].ledger) and not privacy.has_same_rows(earlier, folder, ledger, tasks[0].training):
        return "other rows, or with a privacy ledger that is not in this GLUETUNE_HOME"
    for method in plugins.changed(earlier.plugin_hashes):
        return f"other code for {method}, of which it keeps a copy in {folder.plugin_copy(method)}"
    return None
