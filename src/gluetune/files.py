"""File hashes, and atomic writes that never leave half of a file behind after a crash."""

import errno
import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gluetune.errors import Interrupted

UNFINISHED_SUFFIX = ".unfinished"

# SIGHUP comes when a terminal or an SSH connection closes. Windows lacks it.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A draft's name must fit the file system's limit of 255 bytes, whatever the script.
_LONGEST_DRAFT_STEM = 50


def digest(path: Path) -> str:
    """Return the SHA-256 of a file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_digest(paths: Iterable[Path]) -> str:
    """Return one SHA-256, in hexadecimal, of several files' contents in the given order."""
    return hashlib.sha256(b"".join(bytes.fromhex(digest(path)) for path in paths)).hexdigest()


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed for lack of space, a quota or a limit on the size of files."""
    return isinstance(error, OSError) and error.errno in _NO_SPACE


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `Interrupted`, so that drafts are removed as they are after Ctrl-C.

    A program that handles or ignores a signal, as one under `nohup` does, goes on doing so.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [
        number for number in _STOP_SIGNALS if in_main_thread and signal.getsignal(number) is signal.SIG_DFL
    ]

    def stop(number: int, _frame: object) -> None:
        raise Interrupted("Stopped.", number)

    for number in unhandled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path that replaces `target` if the block succeeds.

    An existing target keeps its mode. A symbolic link stays a link, and the file behind it is replaced.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[-_LONGEST_DRAFT_STEM:]}.{os.getpid()}{UNFINISHED_SUFFIX}")
    with raising_on_sigterm():
        try:
            if target.exists():
                draft.touch(0o600)  # The old file may be one that other users must not read.
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
