"""Results that are slow to work out and are no runs, such as a teacher's answers, kept in the cache."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gluetune.files import replacing
from gluetune.home import cache_folder
from gluetune.messages import log
from gluetune.runs.folder import slug


def memo_folder() -> Path:
    return (cache_folder() / "memos").absolute()


def memo_files() -> list[Path]:
    return sorted(memo_folder().glob("[!.]*.json"))


def remembered(title: str, key: Any, make: Callable[[], Any]) -> Any:
    """What `make` returns, after a trip through JSON, so that it is the same made or found."""
    file = memo_folder() / f"{slug(title)}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    with suppress(OSError, ValueError):
        found = json.loads(file.read_bytes())
        log.info("Reusing from the cache: %s.", title)
        return found
    text = json.dumps(make())
    with suppress(OSError), replacing(file) as draft:  # A cache that cannot be written only costs time.
        draft.write_text(text)
    return json.loads(text)
