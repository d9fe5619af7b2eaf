"""The cache of an API's replies, in which each is saved as it arrives."""

import hashlib
import json
import sqlite3
import threading
from typing import Any, Self

from gluetune.errors import UsageError
from gluetune.pipeline.cache import results_folder
from gluetune.runs.folder import slug

_LONGEST_NAME = 40
_SECONDS_TO_WAIT = 60


class ReplyCache:
    """The replies of one model at one address, by a hash of the request. Processes can share it."""

    def __init__(self, url: str, model: str) -> None:
        digest = hashlib.sha256(json.dumps([url, model]).encode()).hexdigest()[:16]
        self._path = results_folder() / f"replies-of-{slug(model)[:_LONGEST_NAME]}-{digest}.sqlite"
        self._lock = threading.Lock()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self._path, _SECONDS_TO_WAIT, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from None
        self._execute("CREATE TABLE IF NOT EXISTS replies (request TEXT PRIMARY KEY, reply BLOB)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    def get(self, request: str) -> str | None:
        """Return the reply to a request, or None if it has not been answered."""
        row = self._execute("SELECT reply FROM replies WHERE request = ?", request)
        return row[0].decode() if row else None

    def put(self, request: str, reply: str) -> None:
        """Save a reply for good."""
        self._execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", request, reply.encode(errors="replace"))

    def _execute(self, statement: str, *values: object) -> Any:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> UsageError:
        return UsageError(
            "bad_cache",
            f"{self._path} cannot hold the replies: {error}. Free some space, delete the file if it is "
            "damaged, or set GLUETUNE_HOME to another folder.",
        )
