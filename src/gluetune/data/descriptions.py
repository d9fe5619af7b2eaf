"""Reading `--descriptions`, which says what each class means to a model that goes by the class names."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gluetune.data.tables.cells import as_text
from gluetune.data.tables.reading import read_chunks
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError, unknown
from gluetune.tasks.matching import normalise_name
from gluetune.tasks.task import Task

_FORM = "Write `name: description` on each line, or give a table of `class` and `description`."
_HEADER = re.compile(r"(class|label|name|intent|category)(es|s)?")


def read_descriptions(option: Any) -> Any:
    """Return the descriptions in a file, by class name. Anything but a path is returned as it is."""
    if not isinstance(option, str | os.PathLike):
        return option
    path = Path(option).expanduser()
    try:
        pairs = _table(path) if path.suffix.casefold() in (".csv", ".tsv", ".xlsx") else _lines(path)
    except OSError as error:
        raise _bad(path, f"it cannot be read ({error.strerror})") from None
    descriptions: dict[str, str] = {}
    for name, text in pairs:
        if name.strip() in descriptions:
            raise _bad(path, f"it describes {name.strip()!r} twice")
        descriptions[name.strip()] = " ".join(text.split())
    if not any(descriptions.values()):
        raise _bad(path, "it describes no class")
    return descriptions


def _lines(path: Path) -> list[tuple[str, str]]:
    with path.open("rb") as stream:
        text = TextFile(str(path), stream, None).read().strip()
    if text.startswith("{"):
        try:
            return [(name, str(description)) for name, description in json.loads(text).items()]
        except ValueError as error:
            raise _bad(path, f"it is not valid JSON ({error})") from None
    pairs = []
    for line in filter(str.strip, text.splitlines()):
        # A colon with a space after it comes first, since a class may be called `topic:billing`.
        if not (found := re.match(r"(.+?)(?::\s|\t)(.*)", line) or re.match(r"(.+?)[:：](.*)", line)):
            raise _bad(path, f"the line {line.strip()[:60]!r} has no colon")
        pairs.append((found[1], found[2]))
    return pairs


def _table(path: Path) -> list[tuple[str, str]]:
    rows = [list(map(as_text, row)) for chunk in read_chunks(path, {"header": "none"}) for row in chunk.rows]
    for at, row in enumerate(rows):
        titles = [cell.strip().casefold() for cell in row]
        name = next((column for column, title in enumerate(titles) if _HEADER.fullmatch(title)), None)
        if name is not None and "description" in titles:
            text = titles.index("description")
            return [(each[name], each[text]) for each in rows[at + 1 :] if each[text]]
    if any(len(row) != 2 for row in rows):
        raise _bad(path, "it has neither two columns, nor columns called class and description")
    return [(name, text) for name, text in rows if text]


def _bad(path: Path, cause: str) -> UsageError:
    return UsageError("bad_descriptions", f"--descriptions {path} cannot be used: {cause}. {_FORM}")


def by_class(task: Task, descriptions: Mapping[str, str] | str | None) -> dict[str, str]:
    """Return the descriptions under the task's own spellings, and refuse one of a class that it lacks."""
    if not isinstance(descriptions, Mapping):
        return {}
    spellings = {normalise_name(name): name for name in task.classes}
    found = {}
    for name, text in descriptions.items():
        if (known := name if name in task.classes else spellings.get(normalise_name(name))) is None:
            raise UsageError("bad_descriptions", f"--descriptions: {unknown('class', name, task.classes)}")
        found[known] = text
    return found
