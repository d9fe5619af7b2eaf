"""Finding the rows that a model has already learned, and leaving them out of its score."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from gluetune.data.dataset import Split
from gluetune.data.sources import open_dataset
from gluetune.errors import UsageError
from gluetune.exporting.folder import MANIFEST
from gluetune.messages import Notice, silenced
from gluetune.recipes.arguments import PathLike, TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import read_predictions
from gluetune.runs.pretraining import PretrainingFolder
from gluetune.runs.record import Provenance, Record
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.catalog import BENCHMARKS

_USUAL_OVERLAP = 0.05


def upstream_models(args: TrainArguments) -> list[str]:
    """Return each model, run or task that a run learns from besides its training rows."""
    named = [args.model, args.init_from, args.labelled_by, *args.teacher, *args.source]
    named += [folder for options in args.options.values() for folder in folders_among(options)]
    return list(dict.fromkeys(filter(None, named)))


def folders_among(options: Mapping[str, Any]) -> list[str]:
    """Return the folders that a component's options name, since any may be a model that it learns from."""
    paths = (os.fspath(value) for value in options.values() if isinstance(value, str | os.PathLike))
    # pathlib raises on a text that is too long for a name, or that starts with ~ and names no user.
    return [path for path in paths if os.path.isdir(os.path.expanduser(path))]  # noqa: PTH111, PTH112


def seen_by(model: PathLike) -> SeenRows:
    """Return the rows that a run, an export or what `pretrain` wrote has seen. Others are not known."""
    path = Path(model).expanduser()
    if (folder := RunFolder(path)).is_run():
        record = folder.read()
        if record.provenance:
            return SeenRows.load(folder, record.provenance)
        if record.language_model:
            return SeenRows.of(record.task, record.language_model.demonstrations)
        if record.command == "ensemble":
            return SeenRows.union(seen_by(member.path) for member in folder.members())
        return SeenRows.union(_seen_by_format_1(folder, record))
    if (pretrained := PretrainingFolder(path)).exists():
        return SeenRows.load(pretrained.training, pretrained.read().provenance)
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return SeenRows(provenance=Provenance(**manifest.get("provenance", {"unhashed_tasks": ["a table"]})))
    except (OSError, ValueError, TypeError, AttributeError):
        return SeenRows()


def unknown_tables(seen: SeenRows) -> list[str]:
    """Return the users' tables that were learned without noise, and whose rows cannot be recognised."""
    return [name for name in seen.provenance.unhashed_tasks if name not in BENCHMARKS]


def without_learned_rows(split: Split, seen: SeenRows) -> Split:
    """Return the rows of `split` that the model has not learned. They still count as the whole split."""
    unseen = list(compress(split.examples, ~seen.has_learned(split.examples)))
    return replace(split, examples=unseen, full_size=split.full_size - (len(split) - len(unseen)))


def leak_warnings(leaked: int, left: int, seen: SeenRows) -> list[Notice]:
    """Warn of `leaked` rows that were left out of a score, and of upstream rows that cannot be checked."""
    return excluded_rows(leaked, left, seen) + unchecked_rows(seen)


def excluded_rows(leaked: int, left: int, seen: SeenRows, model: str = "the model") -> list[Notice]:
    """Warn of `leaked` rows that were left out of a score."""
    if not leaked:
        return []
    outcome = f"It is of the other {left:,}." if left else "No row is left to score."
    message = (
        f"The score leaves out {leaked:,} of the rows, because {model} or one that it learned from was "
        f"trained on them or on near-copies of them. {outcome}"
    )
    message += "" if left else " Give rows that are new to it."
    return [Notice("leak", message + _pretraining_remedy(seen))]


def unchecked_rows(seen: SeenRows, model: str = "The model", *, is_export: bool = False) -> list[Notice]:
    """Warn if a model learned rows that cannot be recognised, and so cannot be left out of its score."""
    private_tables = [name for name in seen.provenance.private_tasks if name not in BENCHMARKS]
    if not (tables := dict.fromkeys([*unknown_tables(seen), *private_tables])):
        return []
    message = (
        f"{model} learned from {', '.join(tables)}, but has no record of those rows. If any of them are "
        "scored here, the score is too high."
    )
    if is_export:
        message += " No export has such a record. To find out, `evaluate` its run on these rows."
    return [Notice("leak_unchecked", message)]


def benchmark_warnings(splits: Sequence[Split], seen: SeenRows) -> list[Notice]:
    """Warn if the model was trained on many of a benchmark's scored rows, which are never left out.

    Official splits repeat a few training rows, so a small overlap gets no warning.
    """
    learned = sum(int(seen.has_learned(split.examples).sum()) for split in splits)
    if learned <= _USUAL_OVERLAP * (rows := sum(map(len, splits))):
        return []
    message = (
        f"The model was trained on {learned:,} of these {rows:,} rows. A benchmark's split is always scored "
        "whole, so the score is too high."
    )
    return [Notice("leak", message + _pretraining_remedy(seen))]


def _pretraining_remedy(seen: SeenRows) -> str:
    remedy = " Pretraining on a row's text counts, and `pretrain --exclude TASK` prevents it."
    return remedy if len(seen.pretrained) else ""


def _seen_by_format_1(folder: RunFolder, record: Record) -> Iterator[SeenRows]:
    """Yield what a run of the first release has seen.

    It stored no hashes, so they are made again if possible.
    """
    protocol = record.protocol
    upstream = [name for start in protocol.warm_starts for name in start.partition(" on ")[2].split(" and ")]
    upstream += [name for source in protocol.sources for name in source.split(" + ")]
    # A teacher that was a run is named by its method and not as it was given, and had learned the same task.
    given = record.request.get("teacher", ())
    upstream += [record.task.name for teacher in protocol.teachers if teacher not in given]
    yield SeenRows(provenance=Provenance(unhashed_tasks=upstream))
    models = [*protocol.teachers, *([record.backbone.id] if record.backbone else [])]
    yield from (seen_by(model) for model in models if Path(model, MANIFEST).is_file())
    if spent := record.privacy:
        event = (spent.noise_multiplier, spent.sample_rate, spent.steps)
        yield SeenRows(provenance=Provenance(private_tasks=[record.task.name], private_runs=[event]))
        return
    for task_folder in folder.by_task():
        if not (learned := task_folder.read()).protocol.trained_rows:
            continue
        found = SeenRows(provenance=Provenance(unhashed_tasks=[learned.task.name]))
        with suppress(UsageError), silenced():
            found = _recovered(task_folder, learned) or found
        yield found


def _recovered(folder: RunFolder, record: Record) -> SeenRows | None:
    """Hash a run's training rows from its table, if the table is still there and has the same rows."""
    if not (record.task.columns and record.source and Path(record.source).exists()):
        return None
    training = record.data["train"]
    rows = open_dataset(record.source, like=record.task).corpus().examples[: training.full_size]
    if Split("", rows, 0).fingerprint == training.fingerprint:
        return SeenRows.of(record.task, rows)
    held_ids = {example.id for example in read_predictions(folder.predictions("validation"))[0]}
    held = [row for row in rows if row.id in held_ids]
    if Split("", held, 0).fingerprint != record.data["validation"].fingerprint:
        return None
    return SeenRows.of(record.task, [row for row in rows if row.id not in held_ids], held)
