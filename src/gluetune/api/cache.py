"""The public function `cache`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gluetune.errors import UsageError
from gluetune.pipeline.cache import discard_unless_busy, is_finished, result_files, stages_folder
from gluetune.runs.folder import RunFolder


@dataclass
class CachedStage:
    """An earlier training stage that is kept for reuse."""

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
class CachedResult:
    """A slow result that is kept for reuse, such as a teacher's answers or paraphrases."""

    file: str
    bytes: int
    removed: bool


@dataclass
class Cache:
    """The contents of the cache. `memos` are the results that are not runs."""

    folder: str
    stages: list[CachedStage]
    memos: list[CachedResult]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def cache(*, clear: bool = False) -> Cache:
    """List the training stages and other results that methods have cached and, with `clear`, remove them.

    A stage that is being trained stays. Privacy ledgers are kept elsewhere, and are never touched.
    """
    try:
        folders = [RunFolder(path) for path in sorted(stages_folder().glob("[!.]*")) if path.is_dir()]
        stages = [_describe(folder) for folder in folders]
        for folder, stage in zip(folders, stages, strict=True):
            stage.removed = clear and discard_unless_busy(folder)
        memos = [CachedResult(str(file), file.stat().st_size, clear) for file in result_files()]
        if clear:
            for memo in memos:
                Path(memo.file).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            "bad_cache",
            f"{error.filename} cannot be read or removed: {error.strerror}. Check its permissions.",
        ) from None
    return Cache(str(stages_folder()), stages, memos)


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
        tuple(learned.task.name for learned in record.learned),
        record.recipe.get("model"),
        record.recipe.get("steps"),
    )
