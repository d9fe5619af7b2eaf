"""A run's settings as a study holds them, and as `train` takes them."""

from typing import Any

from gluetune.data.tables.options import TableOptions
from gluetune.recipes.arguments import TrainArguments, parse
from gluetune.recipes.config import with_config

#: Keywords of `train`, and pieces' options as `lora.rank`. A file on this machine is a `Path`.
Settings = dict[str, Any]

TABLE_KEYS = frozenset(TableOptions.__annotations__)
#: These decide which rows are learned, held out and scored.
ROW_KEYS = TABLE_KEYS | {"train_split", "validation", "data_seed", "data_dir"}
KEYS = sorted({*TrainArguments.model_fields, *TABLE_KEYS})


class Choices(tuple[Any, ...]):
    """The values that a search tries for one key."""


def keywords(settings: Settings) -> dict[str, Any]:
    """`settings` as `train` takes them."""
    options = {key: value for key, value in settings.items() if "." in key}
    return {key: value for key, value in settings.items() if key not in options} | {"options": options}


def request_of(settings: Settings) -> tuple[TrainArguments, TableOptions]:
    return parse(TrainArguments, with_config(keywords(settings), None))


def sources(settings: Settings) -> list[str]:
    """The tasks and runs that a staged method learns from first."""
    return request_of(settings)[0].source


def in_words(settings: Settings) -> str:
    return ", ".join(f"{key} = {value}" for key, value in settings.items())
