"""The cache of earlier training stages, and of other slow results such as a teacher's answers."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.home import cache_folder
from gluetune.messages import log
from gluetune.runs.folder import RunFolder, slug

_LONGEST_NAME = 40


def stages_folder() -> Path:
    return (cache_folder() / "stages").absolute()


def folder_for(title: str, key: str) -> RunFolder:
    """Return a stage's folder. The key alone tells stages apart, and the title is there for people."""
    return RunFolder(stages_folder() / f"{slug(title)[:_LONGEST_NAME]}-{key}")


def is_finished(folder: RunFolder) -> bool:
    """Return whether a stage has finished and its weights can be read."""
    try:
        folder.read_trained()
        with safe_open(folder.weights, "numpy"):
            return True
    except (UsageError, SafetensorError):
        return False


def _lock(folder: RunFolder) -> FileLock:
    """Return a stage's lock. It lies outside the folder, so that it holds while the folder is removed."""
    return FileLock(stages_folder() / ".locks" / folder.path.name)


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Lock a stage, first waiting for any other process that is training it."""
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to train %s.", folder.path.name)
        lock.acquire()
    except OSError as error:
        raise UsageError(
            "bad_cache",
            f"{stages_folder()} cannot be written: {error.strerror}. Set GLUETUNE_HOME to another folder.",
        ) from None
    try:
        yield
    finally:
        lock.release()


def discard_unless_busy(folder: RunFolder) -> bool:
    """Remove a stage unless it is being trained, and return whether it was removed."""
    try:
        with _lock(folder).acquire(blocking=False):
            folder.discard()
    except Timeout:
        return False
    return True


def results_folder() -> Path:
    return (cache_folder() / "memos").absolute()


def result_files() -> list[Path]:
    return sorted(file for file in results_folder().glob("[!.]*") if file.suffix in (".json", ".sqlite"))


def cached_result(title: str, key: Any, make: Callable[[], Any]) -> Any:
    """Return what `make` returns, computing it only once for each `key`.

    The result always passes through JSON, so that it is the same whether it was computed or found.
    """
    file = (
        results_folder() / f"{slug(title)}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    )
    with suppress(OSError, ValueError):
        found = json.loads(file.read_bytes())
        log.info("Reusing from the cache: %s.", title)
        return found
    text = json.dumps(make())
    with suppress(OSError), replacing(file) as draft:  # A cache that cannot be written only costs time.
        draft.write_text(text)
    return json.loads(text)
