"""The files on this machine that a run reads."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gluetune.data import official
from gluetune.data.tables.folders import split_files
from gluetune.files import joint_digest
from gluetune.runs.folder import RunFolder
from gluetune.studies.settings import Settings, sources
from gluetune.tasks.catalog import find as find_benchmark


def with_paths(value: Any, change: Callable[[Path], Any]) -> Any:
    """`value`, with every path in it changed."""
    if isinstance(value, dict):
        return {key: with_paths(own, change) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [with_paths(own, change) for own in value]
    return change(value) if isinstance(value, Path) else value


def files_in(path: Path) -> list[Path]:
    """A file, a model folder, or what it takes to start from a run."""
    if not path.is_dir():
        return [path]
    patterns = ("run.json", "*.safetensors") if RunFolder(path).exists() else ("*",)
    return sorted(
        file
        for pattern in patterns
        for file in path.rglob(pattern)
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def digest(path: Path) -> str:
    return f"sha256:{joint_digest(files_in(path))}"


def needed(tasks: Sequence[str | Path], settings: Settings) -> dict[Path, list[Path]]:
    """Each path that a run names, with those of its files that the run reads."""
    named: list[Path] = []
    with_paths({key: value for key, value in settings.items() if key != "data_dir"}, named.append)
    named += [model for path in named for model in _model_folders(path)]
    found = {path: files_in(path) for path in named}
    for table in (task for task in tasks if isinstance(task, Path)):
        splits = split_files(table).values() if table.is_dir() else [[table]]
        found[table] = [file for files in splits for file in files]
    if data_dir := settings.get("data_dir"):
        benchmarks = filter(None, (find_benchmark(str(task)) for task in (*tasks, *sources(settings))))
        wanted = [
            official.locate(benchmark, data_dir / benchmark.folder, split)
            for benchmark in benchmarks
            for split in ("train", *benchmark.scored)
        ]
        found[data_dir] = [*found.get(data_dir, []), *filter(Path.exists, wanted)]
    return found


def _model_folders(path: Path) -> list[Path]:
    if not (run := RunFolder(path)).exists():
        return []
    backbones = (own.read().backbone for own in run.members() or [run])
    return [Path(own.id) for own in backbones if own and Path(own.id).is_absolute()]
