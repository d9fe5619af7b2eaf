"""Reading one table of a study's file, such as `[train]` or `[arms.lora]`, as checked, flat settings."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, create_model

from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError, unknown
from gluetune.methods import registry
from gluetune.recipes.arguments import TrainArguments
from gluetune.studies.mistakes import Mistakes
from gluetune.studies.settings import KEYS, ROW_KEYS, TABLE_KEYS, Choices, Settings

_NEVER_SEARCHED = ROW_KEYS | {"seed", "metric", "select_on", "init_from", "plugin", "device"}
_ALWAYS_FILES = ("plugin", "data_dir")
_SOMETIMES_FILES = ("model", "teacher", "source", "validation", "classes")
_TABLE_FIELDS: dict[str, Any] = {key: (kind, None) for key, kind in TableOptions.__annotations__.items()}
_Table = create_model("Table", **_TABLE_FIELDS)


def read_settings(table: Mapping[str, Any], place: str, mistakes: Mistakes) -> Settings:
    """The valid keys of `table`. The others go to `mistakes`."""
    settings: Settings = {}
    # A plug-in comes first, since other keys may name its methods.
    for key, value, searched in sorted(_entries(table), key=lambda entry: entry[0] != "plugin"):
        with mistakes.at(f"{place}.{'search.' * searched}{key}"):
            if key in settings:
                raise UsageError("bad_study", "It is given twice in this table. Keep one.")
            read = _choices if searched else _value
            settings[key] = read(key, value, mistakes.file.parent)
    return settings


def beside(folder: Path, spelled: str) -> Path | None:
    """The file or folder that `spelled` names, if there is one. A linked file keeps its own name."""
    try:
        path = folder / Path(spelled).expanduser()
        if not spelled or not path.exists():
            return None
    except (OSError, RuntimeError):
        return None
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _entries(table: Mapping[str, Any], searched: bool = False) -> Iterator[tuple[str, Any, bool]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            yield _spelled(key), value, searched
        elif key in ("search", "options"):
            yield from _entries(value, searched or key == "search")
        else:
            yield from ((_spelled(f"{key}.{own}"), inner, searched) for own, inner in value.items())


def _spelled(key: str) -> str:
    piece, dot, own = key.rpartition(".")
    return piece.lower() + dot + own.replace("-", "_")


def _choices(key: str, values: Any, folder: Path) -> Any:
    if key in _NEVER_SEARCHED:
        raise UsageError("bad_study", f"A search cannot choose {key}. Give it one value, or an arm for each.")
    if not isinstance(values, list) or not values:
        raise UsageError("bad_study", f"It is {values!r}. List the values to try, as in [1e-4, 4e-4].")
    distinct = [value for index, value in enumerate(values) if value not in values[:index]]
    choices = Choices(_value(key, value, folder) for value in distinct)
    return choices if len(choices) > 1 else choices[0]


def _value(key: str, value: Any, folder: Path) -> Any:
    piece, _, own = key.rpartition(".")
    if piece:
        if (spec := registry.every_spec().get(piece)) is None:
            raise unknown("piece", piece, registry.every_spec())
        if own not in spec.options.model_fields:
            raise unknown("option", own, spec.options.model_fields)
        _check(spec.options, own, value)
    elif key == "search":
        raise UsageError("bad_study", "Name the key to search, as in search.lr = [1e-4, 4e-4].")
    elif key in ("seeds", "tasks", "format", "baseline"):
        raise UsageError("bad_study", f"{key} belongs at the top of the file, before any [table].")
    elif key not in KEYS:
        raise unknown("key", key, KEYS)
    else:
        _check(_Table if key in TABLE_KEYS else TrainArguments, key, value)
    value = _located(key, value, folder)
    if key == "plugin":
        registry.load_plugins(map(str, value if isinstance(value, list) else [value]))
    elif key == "method":
        registry.parse(value)
    return value


def _check(schema: type[BaseModel], key: str, value: Any) -> None:
    if isinstance(value, bool) and "bool" not in str(schema.model_fields[key].annotation):
        raise UsageError("bad_study", f"It is {str(value).lower()}, but it is not a switch. Give a value.")
    try:
        schema(**{key: value})
    except ValidationError as error:
        for fault in (fault for fault in error.errors() if fault["loc"][:1] == (key,)):
            reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise UsageError("bad_study", f"It is {value!r}: {reason}.") from None


def _located(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list) and key != "classes":
        return [_located(key, item, folder) for item in value]
    if not isinstance(value, str) or key == "init_from":  # It may name a task, which the design settles.
        return value
    looks_like_one = value.startswith(("./", "../", "~/")) or Path(value).is_absolute()
    may_be_one = key in _SOMETIMES_FILES or key in _ALWAYS_FILES or ("." in key and looks_like_one)
    if may_be_one and (path := beside(folder, value)):
        return path
    if key in _ALWAYS_FILES or (key in _SOMETIMES_FILES and looks_like_one) or _names_rows(key, value):
        raise UsageError("bad_study", f"There is no {folder / value}. Paths start at the study's file.")
    return value


def _names_rows(key: str, value: str) -> bool:
    return key == "validation" and not re.fullmatch(r"[\d.]+|hf://.+", value)
