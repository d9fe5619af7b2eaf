"""`cache`: the stages that are kept for reuse."""

from dataclasses import asdict, dataclass
from typing import Any

from gluetune.api.shelf import discard_unless_busy, is_finished, shelf
from gluetune.errors import UsageError
from gluetune.runs.folder import RunFolder


@dataclass
class CachedStage:
    #: A run, which --source accepts.
    run: str
    bytes: int
    #: `finished`, `unfinished` or `damaged`.
    status: str = "damaged"
    method: str | None = None
    tasks: tuple[str, ...] = ()
    model: str | None = None
    steps: int | None = None
    removed: bool = False


@dataclass
class Cache:
    folder: str
    stages: list[CachedStage]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def cache(*, clear: bool = False) -> Cache:
    """List the stages that staged methods have trained and, with `clear`, remove them.

    A stage that is being trained stays. Privacy ledgers are kept elsewhere, and are never touched.
    """
    try:
        folders = [RunFolder(path) for path in sorted(shelf().glob("[!.]*")) if path.is_dir()]
        stages = [_describe(folder) for folder in folders]
        for folder, stage in zip(folders, stages, strict=True):
            stage.removed = clear and discard_unless_busy(folder)
    except OSError as error:
        raise UsageError(
            "bad_cache",
            f"{error.filename} cannot be read or removed: {error.strerror}. Check its permissions.",
        ) from None
    return Cache(str(shelf()), stages)


def _describe(folder: RunFolder) -> CachedStage:
    size = sum(file.stat().st_size for file in folder.path.rglob("[!.]*") if file.is_file())
    try:
        record = folder.read()
    except UsageError:
        return CachedStage(str(folder.path), size, "damaged" if folder.exists() else "unfinished")
    ended = "damaged" if record.status == "finished" else "unfinished"
    return CachedStage(
        str(folder.path),
        size,
        "finished" if is_finished(folder) else ended,
        record.recipe.get("method"),
        tuple(own.task.name for own in record.learned),
        record.recipe.get("model"),
        record.recipe.get("steps"),
    )
