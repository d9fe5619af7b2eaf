"""All that is wrong with a study's file, gathered to be said at once."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gluetune.errors import UsageError
from gluetune.studies.settings import KEYS


class Mistakes:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._places: dict[str, dict[str, None]] = {}
        self._lists_keys = False

    def add(self, place: str, message: str) -> None:
        self._places.setdefault(message, {})[place] = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._lists_keys |= error.code == "unknown_key"
            self.add(place, error.message)

    def raise_any(self) -> None:
        if not self._places:
            return
        lines = [f"  {', '.join(places)}: {message}" for message, places in self._places.items()]
        count = "a mistake" if len(lines) == 1 else f"{len(lines)} mistakes"
        keys = [f"The keys are: {', '.join(KEYS)}, search and PIECE.KEY."] if self._lists_keys else []
        raise UsageError("bad_study", "\n".join([f"{self.file} has {count}:", *lines, *keys]))


def dotted(*keys: str) -> str:
    """A place in the file, as TOML spells it."""
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
