"""From a checked request to a finished run: find the folder, and start, continue or skip the run in it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gluetune.api.results import describe_rows
from gluetune.api.run import Run, load
from gluetune.api.running.private import NO_FINGERPRINT
from gluetune.api.running.rows import Division
from gluetune.data.tables.options import flag
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.recipes.request import PathLike, Request
from gluetune.runs.folder import RUNS, RunFolder
from gluetune.runs.record import Learned, Record

if TYPE_CHECKING:
    from gluetune.federated.rounds import Cohort

_REMEDY = "--resume or --overwrite"


@dataclass(frozen=True)
class Destination:
    out: PathLike | None = None
    resume: bool = False
    overwrite: bool = False

    def check(self, request: Request) -> None:
        if self.resume and self.overwrite:
            raise UsageError(
                "bad_option", "--resume keeps a run and --overwrite replaces it. Give one of them."
            )
        if self.out is not None:
            folder = RunFolder(Path(self.out))
            folder.check_free(overwrite=self.resume or self.overwrite, remedy=_REMEDY)
            for earlier in filter(None, [request.init_from, *request.teacher, *request.source]):
                folder.check_is_not(earlier)

    def folder(self, record: Record) -> RunFolder:
        if self.out is not None:
            return RunFolder(Path(self.out))
        earlier = RUNS.glob("*/run.json") if self.resume else ()
        for file in sorted(earlier, key=os.path.getmtime, reverse=True):
            with suppress(UsageError):
                if not _difference(RunFolder(file.parent).read(), record):
                    return RunFolder(file.parent)
        return RunFolder.fresh(record.task.name, record.request.get("method", ""))


def start(
    request: Request,
    tasks: Sequence[Division],
    destination: Destination,
    started: float,
    *,
    cohort: "Cohort | None" = None,
    leads: bool = False,
) -> Run:
    """`started` is when the command began, by `time.monotonic`. The rest is as in `Fitting`."""
    first, *further = (_learned(own, tasks) for own in tasks)
    record = Record(
        command="train", status="running", request=request.identity(), further_tasks=further, **dict(first)
    )
    folder = destination.folder(record)
    with folder.claimed():
        folder.check_free(overwrite=destination.resume or destination.overwrite, remedy=_REMEDY)
        earlier = folder.read() if destination.resume and folder.exists() else None
        if earlier is not None and (difference := _difference(earlier, record)):
            raise UsageError(
                "other_run",
                f"{folder.path} was started with {difference}. Repeat its command, or use --overwrite.",
            )
        if earlier is not None and earlier.status == "finished":
            log.info("%s is already finished.", folder.path)
            return load(folder.path, device=request.device, **request.permissions)

        from gluetune.api.running.automatic import Automatic
        from gluetune.api.running.completion import complete
        from gluetune.api.running.fitting import Fitting

        if request.automatic:
            return complete(Automatic(request, tasks, folder, started), record)
        return complete(Fitting(request, tasks, folder, started, cohort, leads), earlier or record)


def _learned(rows: Division, tasks: Sequence[Division]) -> Learned:
    learned = Learned(
        task=rows.task, source=rows.address, data=describe_rows(rows.splits), warnings=rows.notices
    )
    learned.protocol.joint_with = [own.task.name for own in tasks if own is not rows]
    if rows.ledger:
        learned.data["train"].fingerprint = NO_FINGERPRINT
    return learned


def _difference(earlier: Record, record: Record) -> str | None:
    if earlier.command != record.command:
        return f"`gluetune {earlier.command}`"
    for key in sorted(earlier.request.keys() | record.request.keys()):
        if (value := earlier.request.get(key)) != record.request.get(key):
            name = "--set" if key == "options" else flag(key)
            return f"no {name}" if value is None else f"{name} {value}"
    then, now = ([(own.data, own.task.classes) for own in each.learned] for each in (earlier, record))
    return None if then == now else "other rows"
