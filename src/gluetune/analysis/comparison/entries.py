"""Finding runs, and reading what a comparison needs of each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gluetune.analysis.comparison.answer_sheets import AnswerSheet, read_answer_sheet
from gluetune.analysis.comparison.results import Skipped
from gluetune.analysis.grouping import grouped
from gluetune.errors import UsageError
from gluetune.recipes.arguments import PathLike
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.catalog import BENCHMARKS


@dataclass(eq=False)
class Entry:
    """One run on one task."""

    #: A joint run's folder, as it reads for this task.
    run: RunFolder
    record: Record
    task: str
    #: All the run's tasks, if it has several.
    joint: Sequence[str] = ()
    sheets: list[AnswerSheet] = field(default_factory=list)
    #: Why it has no score to compare.
    trouble: str | None = None
    is_copy: bool = False
    arm: str = ""
    #: The same for the runs of a task that have the same ids and gold labels.
    rows: int | None = None
    #: How many of its scored rows the comparison leaves out, because another run had learned them.
    leaked: int = 0

    @property
    def folder(self) -> Path:
        return self.run.path

    @property
    def seed(self) -> int | None:
        return self.record.recipe.get("seed")


def as_paths(*given: PathLike | Sequence[PathLike]) -> list[Path]:
    """Python's callers may give runs one by one, or in lists."""
    return [
        Path(path) for each in given for path in ([each] if isinstance(each, str | os.PathLike) else each)
    ]


def read_entries(places: Sequence[Path]) -> tuple[list[Entry], list[Skipped]]:
    """Every run in or under `places`, once, and those whose records cannot be read."""
    entries: list[Entry] = []
    unreadable = []
    runs: dict[Path, RunFolder] = {}
    for run in (run for place in places for run in _runs_in(place)):
        runs.setdefault(run.path.resolve(), run)
    for run in runs.values():
        try:
            records = {folder: folder.read() for folder in run.by_task()}
        except UsageError as error:
            unreadable.append(Skipped(run=str(run.path), reason=error.message))
            continue
        joint = [record.task.name for record in records.values()] if len(records) > 1 else []
        entries += [_entry(folder, record, joint) for folder, record in records.items()]
    _keep_unseen_rows(entries)
    _match_rows(entries)
    return entries, unreadable


def _runs_in(place: Path) -> list[RunFolder]:
    if not place.exists():
        raise UsageError("unknown_run", f"{place} does not exist. Give a run, or a folder that holds runs.")
    if not place.is_dir():
        remedy = (
            "Give its folder."
            if place.name == "run.json"
            else "`gluetune score --out` makes a run of predictions."
        )
        raise UsageError("unknown_run", f"{place} is a file, and a run is a folder. {remedy}")
    if not (runs := list(_walk(place))):
        raise UsageError("unknown_run", f"{place} holds no runs: there is no run.json in it or under it.")
    return runs


def _walk(top: Path) -> Iterator[RunFolder]:
    visited = set()
    for name, folders, files in os.walk(top, followlinks=True):
        folder = Path(name)
        again = folder.resolve() in visited
        visited.add(folder.resolve())
        is_run = RunFolder(folder).record_file.name in files
        folders[:] = [] if is_run or again else sorted(own for own in folders if not own.startswith("."))
        if is_run:
            yield RunFolder(folder)


def _entry(folder: RunFolder, record: Record, joint: Sequence[str]) -> Entry:
    entry = Entry(folder, record, record.task.name, joint)
    if record.status == "failed":
        entry.trouble = f"It failed. {record.error.message if record.error else ''}".strip()
    elif record.status != "finished":
        entry.trouble = "It has not finished."
    elif record.result is None:
        entry.trouble = "It scored no rows. Score it with `gluetune evaluate --out`."
    else:
        try:
            entry.sheets = [
                read_answer_sheet(folder.predictions(split), record.task, score.n)
                for split, score in sorted(record.result.splits.items())
            ]
        except UsageError as error:
            entry.trouble = error.message
    return entry


def _keep_unseen_rows(entries: Sequence[Entry]) -> None:
    """Among runs that were given the same rows, keep only the rows that none of them had learned."""

    def rows_given(entry: Entry) -> tuple[str, ...]:
        splits = sorted(entry.record.result.splits) if entry.record.result else ()
        return tuple(entry.record.data[split].fingerprint for split in splits if split in entry.record.data)

    for given, alike in grouped((entry for entry in entries if entry.sheets), rows_given).items():
        for split in range(len(given)) if any(entry.record.leak for entry in alike) else ():
            unseen = set.intersection(*(set(entry.sheets[split].ids) for entry in alike))
            for entry in alike:
                sheet = entry.sheets[split]
                entry.sheets[split] = sheet.only(unseen)
                entry.leaked += len(sheet.ids) - len(unseen)
                if not unseen:
                    entry.trouble = "Every one of its scored rows was a training row of one of the runs."


def _match_rows(entries: Sequence[Entry]) -> None:
    """A user's table is named by its file, so the same rows may come under several names. They get one."""
    numbers: dict[object, int] = {}
    names: dict[object, str] = {}
    for entry in entries:
        if not entry.sheets:
            continue
        record = entry.record
        entry.rows = numbers.setdefault(
            tuple((sheet.ids, sheet.gold) for sheet in entry.sheets), len(numbers)
        )
        splits = record.result.splits if record.result else ()
        texts = frozenset(record.data[split].fingerprint for split in splits if split in record.data)
        if texts and entry.task not in BENCHMARKS:
            entry.task = names.setdefault((entry.rows, texts), entry.task)
