"""Find the local files that a run reads, to hash them into its key or to ship them to a cluster."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gluetune.data import official
from gluetune.data.tables.folders import split_files
from gluetune.files import joint_digest
from gluetune.runs.folder import RunFolder
from gluetune.studies.settings import Settings, source_tasks
from gluetune.tasks.catalog import find as find_benchmark


def map_leaves(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts and lists, with `function` applied to each value of type `kind`."""
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, kind, function) for item in value]
    return function(value) if isinstance(value, kind) else value


def _files_in(path: Path) -> list[Path]:
    """Return `path` if it is a file, a run folder's records and weights, or all of another folder's files."""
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
    """Return a hash of the contents of a file, a model folder or a run."""
    return f"sha256:{joint_digest(_files_in(path))}"


def input_files(tasks: Sequence[str | Path], settings: Settings) -> dict[Path, list[Path]]:
    """Return each local path in a run's tasks or settings, with the files under it that the run reads."""
    paths: list[Path] = []
    map_leaves({key: value for key, value in settings.items() if key != "data_dir"}, Path, paths.append)
    paths += [model for path in paths for model in _base_model_folders(path)]
    files = {path: _files_in(path) for path in paths}
    for table in (task for task in tasks if isinstance(task, Path)):
        splits = split_files(table).values() if table.is_dir() else [[table]]
        files[table] = [file for split in splits for file in split]
    if data_dir := settings.get("data_dir"):
        benchmarks = filter(None, (find_benchmark(str(task)) for task in (*tasks, *source_tasks(settings))))
        wanted = [
            official.locate(benchmark, data_dir / benchmark.folder, split)
            for benchmark in benchmarks
            for split in ("train", *benchmark.scored)
        ]
        files[data_dir] = [*files.get(data_dir, []), *filter(Path.exists, wanted)]
    return files


def _base_model_folders(path: Path) -> list[Path]:
    """Return the local model folders that the run at `path` was trained from, if it is a run."""
    if not (run := RunFolder(path)).exists():
        return []
    backbones = (member.read().backbone for member in run.members() or [run])
    return [Path(backbone.id) for backbone in backbones if backbone and Path(backbone.id).is_absolute()]
