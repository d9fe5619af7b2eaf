"""The failures of reading and writing a safetensors file, whichever library's arrays it holds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from gluetune.files import replacing
from gluetune.runs.folder import damaged


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Call the run damaged if the block fails to read `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise damaged(path, "it is missing or cannot be read") from error


@contextmanager
def writing_weights(path: Path) -> Iterator[Path]:
    """Yield a draft to save to, which then replaces `path` atomically."""
    with replacing(path) as draft:
        try:
            yield draft
        except SafetensorError as error:
            # safetensors reports the operating system's errors only in its own message.
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
