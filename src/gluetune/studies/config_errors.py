"""Collect the errors in a study's file, so that the user sees all of them at once."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gluetune.errors import UsageError
from gluetune.studies.settings import KEYS


class ConfigErrors:
    """The errors found so far in `file`, each with the places where it occurs."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._places_by_message: dict[str, dict[str, None]] = {}
        self._has_unknown_key = False

    def add(self, place: str, message: str) -> None:
        """Record an error at `place`, which is a key such as `arms.lora.lr`, or an arm and a task."""
        self._places_by_message.setdefault(message, {})[place] = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Catch a `UsageError` that the block raises, and record it at `place`."""
        try:
            yield
        except UsageError as error:
            self._has_unknown_key |= error.code == "unknown_key"
            self.add(place, error.message)

    def raise_any(self) -> None:
        """Raise one `UsageError` that lists all the recorded errors, if there are any."""
        lines = [f"  {', '.join(places)}: {message}" for message, places in self._places_by_message.items()]
        if not lines:
            return
        count = "a mistake" if len(lines) == 1 else f"{len(lines)} mistakes"
        if self._has_unknown_key:
            lines.append(f"The keys are: {', '.join(KEYS)}, search and METHOD.KEY.")
        raise UsageError("bad_study", "\n".join([f"{self.file} has {count}:", *lines]))


def dotted_key(*keys: str) -> str:
    """Join `keys` as TOML spells a nested key, such as `arms.lora.tasks."glue/rte"`."""
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
