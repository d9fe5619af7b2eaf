"""The flat dictionary in which a study holds a run's settings, and questions about such a run."""

from typing import Any

from gluetune.data.tables.options import TableOptions
from gluetune.methods import compose
from gluetune.recipes.arguments import TrainArguments, parse
from gluetune.recipes.config import with_config
from gluetune.recipes.spec import Spec

#: Keywords of `train`, and methods' options under keys such as `lora.rank`. A local file is a `Path`.
Settings = dict[str, Any]

TABLE_KEYS = frozenset(TableOptions.__annotations__)
#: These keys decide which rows are trained on, held out and scored.
ROW_KEYS = TABLE_KEYS | {"train_split", "validation", "data_seed", "data_dir"}
KEYS = sorted({*TrainArguments.model_fields, *TABLE_KEYS})


class Choices(tuple[Any, ...]):
    """The values that a hyperparameter search tries for one key."""


def parse_settings(settings: Settings) -> tuple[TrainArguments, TableOptions]:
    """Return `settings` as the arguments of `train`, and the options for reading a table."""
    options = {key: value for key, value in settings.items() if "." in key}
    keywords = {key: value for key, value in settings.items() if key not in options}
    return parse(TrainArguments, with_config(keywords | {"options": options}, None))


def specs_of(settings: Settings, num_tasks: int = 1) -> list[Spec]:
    """Return the specs of the methods that a run with `settings` combines, including the default ones."""
    args, _ = parse_settings(settings)
    args = args.replace(model=args.model or compose.implied_model(args))
    return compose.completed(compose.requested(args, tasks=num_tasks))


def is_private(settings: Settings) -> bool:
    """Return whether the run trains with differential privacy."""
    return "epsilon" in settings


def takes_steps(settings: Settings) -> bool:
    """Return whether the run takes optimiser steps, which `probe` and `zero-shot`, for example, do not."""
    return compose.step_of(specs_of(settings)).steps != 0


def source_tasks(settings: Settings) -> list[str]:
    """Return the tasks and runs that a multi-stage method learns from before its target task."""
    return parse_settings(settings)[0].source


def format_settings(settings: Settings) -> str:
    """Return `settings` as text for a message, such as `lr = 0.001, lora.rank = 4`."""
    return ", ".join(f"{key} = {value}" for key, value in settings.items())
