"""The folders in which earlier stages are kept, and the locks on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from gluetune.errors import UsageError
from gluetune.home import cache_folder
from gluetune.messages import log
from gluetune.runs.folder import RunFolder, slug

_LONGEST_NAME = 40


def shelf() -> Path:
    return (cache_folder() / "stages").absolute()


def folder_for(title: str, key: str) -> RunFolder:
    """The title is for people. The key alone tells stages apart."""
    return RunFolder(shelf() / f"{slug(title)[:_LONGEST_NAME]}-{key}")


def is_finished(folder: RunFolder) -> bool:
    try:
        folder.read_trained()
        with safe_open(folder.weights, "numpy"):
            return True
    except (UsageError, SafetensorError):
        return False


def _lock(folder: RunFolder) -> FileLock:
    """It lies outside the folder, so that it still holds while the folder is being removed."""
    return FileLock(shelf() / ".locks" / folder.path.name)


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Wait for any other process that is training the same stage."""
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to train %s.", folder.path.name)
        lock.acquire()
    except OSError as error:
        raise UsageError(
            "bad_cache",
            f"{shelf()} cannot be written: {error.strerror}. Set GLUETUNE_HOME to another folder.",
        ) from None
    try:
        yield
    finally:
        lock.release()


def discard_unless_busy(folder: RunFolder) -> bool:
    try:
        with _lock(folder).acquire(blocking=False):
            folder.discard()
    except Timeout:
        return False
    return True
