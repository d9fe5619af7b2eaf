"""Finding runs, and reading what a comparison needs of each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read the standard one.

from gluetune.analysis.comparison.results import Skipped
from gluetune.analysis.scoring import comparable
from gluetune.errors import UsageError
from gluetune.recipes.request import PathLike
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.predictions import read_predictions
from gluetune.runs.record import Record
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Label, Task


class _Line(TypedDict):
    id: str
    prediction: Label
    label: Label
    group: NotRequired[str | None]
    tags: NotRequired[dict[str, str] | None]


# One call for a whole file, which skips the probabilities, is several times quicker than `read_predictions`.
_LINES = TypeAdapter(list[_Line], config=ConfigDict(strict=True, allow_inf_nan=False))


class Sheet(NamedTuple):
    """One split's predictions as columns, in the order of the ids."""

    ids: tuple[str, ...]
    gold: tuple[Label, ...]
    predicted: tuple[Label, ...]
    groups: list[str | None]
    tags: list[dict[str, str] | None]


@dataclass(eq=False)
class Entry:
    """One run on one task."""

    #: A joint run's folder, as it reads for this task.
    run: RunFolder
    record: Record
    task: str
    #: All the run's tasks, if it has several.
    joint: Sequence[str] = ()
    sheets: list[Sheet] = field(default_factory=list)
    #: Why it has no score to compare.
    trouble: str | None = None
    is_copy: bool = False
    arm: str = ""
    #: The same for the runs of a task that have the same ids and gold labels.
    rows: int | None = None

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
                _read_sheet(folder.predictions(split), record.task, score.n)
                for split, score in sorted(record.result.splits.items())
            ]
        except UsageError as error:
            entry.trouble = error.message
    return entry


def _read_sheet(path: Path, task: Task, n: int) -> Sheet:
    try:
        lines = _LINES.validate_json(b"[" + b",".join(path.read_bytes().splitlines()) + b"]")
    except (OSError, ValidationError) as error:
        read_predictions(path)  # It names the line.
        raise damaged(path, "a row has no label") from error
    lines.sort(key=itemgetter("id"))
    ids = tuple(line["id"] for line in lines)
    if not len(ids) == len(set(ids)) == n:
        raise damaged(
            path, f"it has {len(set(ids)):,} ids on {len(ids):,} lines, where {n:,} rows were scored"
        )
    gold, predicted = [line["label"] for line in lines], [line["prediction"] for line in lines]
    kinds = {"number": (float, float), "multilabel": (tuple, tuple), "entity": (tuple, str)}
    for labels, kind in zip((gold, predicted), kinds.get(task.kind, (str, str)), strict=True):
        if set(map(type, labels)) != {kind}:
            raise damaged(path, f"it has an answer that does not suit {task.name}")
    groups, tags = [line.get("group") for line in lines], [line.get("tags") for line in lines]
    return Sheet(ids, tuple(comparable(task, gold)), tuple(comparable(task, predicted)), groups, tags)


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
