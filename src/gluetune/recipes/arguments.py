"""Validating the options of a call, with errors that name each faulty option as the user spelt it."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, field_validator, model_validator

from gluetune.data.descriptions import read_descriptions
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError, unknown
from gluetune.recipes.options import MACHINE_OPTIONS, ApiOptions, PromptOptions, RuntimeOptions, TrainOptions
from gluetune.recipes.usual_names import USUAL_NAMES

_Model = TypeVar("_Model", bound=BaseModel)
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def as_seconds(value: Any) -> Any:
    """Convert a duration such as `1h30m` to seconds. A number already counts seconds."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)?\s*(h|m|min|s)\s*)+", value.strip().lower()):
        raise ValueError("give a number with its unit, such as 90s, 15m or 1h30m")
    return sum(
        float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)\s*([hms])", value.lower())
    )


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_texts(value: Any) -> Any:
    values = [value] if isinstance(value, str | os.PathLike) else value
    return list(map(_as_text, values)) if isinstance(values, list | tuple) else values


PathText = Annotated[str, BeforeValidator(_as_text)]
PathLike = str | os.PathLike[str]


class Permissions(TypedDict):
    """What the user allows a model's files to do when they load."""

    trust_remote_code: bool
    allow_pickle: bool


class Keywords(BaseModel):
    """A set of keyword arguments that refuses unknown names and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Runtime(ApiOptions, RuntimeOptions, Keywords):
    """The validated options that say how a model is loaded and run."""

    _files = field_validator("plugin", "base_model", mode="before")(as_texts)

    @field_validator("precision", mode="before")
    @staticmethod
    def _refuse_fp16(value: Any) -> Any:
        if value in ("fp16", "float16"):
            raise ValueError("fp16 overflows in T5 and others; use bf16, which is as small")
        return value

    @property
    def permissions(self) -> Permissions:
        return {"trust_remote_code": self.trust_remote_code, "allow_pickle": self.allow_pickle}


class PromptArguments(PromptOptions, Runtime):
    """The validated options of a command that may be given a language model."""

    _descriptions = field_validator("descriptions", mode="before")(read_descriptions)

    @field_validator("words", mode="before")
    @staticmethod
    def _split_commas(value: Any) -> Any:
        return [word.strip() for word in value.split(",")] if isinstance(value, str) else value

    def prompt_options(self) -> dict[str, Any]:
        """Return the options that only a language model has a use for, if they were given."""
        return self.model_dump(
            mode="json", include={*PromptOptions.__annotations__, "shots"}, exclude_defaults=True
        )


class TrainArguments(TrainOptions, Runtime):
    """The validated options of one `train` call, before any default is filled in."""

    model_config = ConfigDict(frozen=True)

    #: The pipeline moves `--teacher` here if the rows have no labels.
    labelled_by: str | None = None

    _path = field_validator("model", "init_from", "validation", mode="before")(_as_text)
    _paths = field_validator("teacher", "source", "track", mode="before")(as_texts)
    _descriptions = field_validator("descriptions", mode="before")(read_descriptions)
    _duration = field_validator("time_limit", mode="before")(as_seconds)

    @model_validator(mode="before")
    @staticmethod
    def _implied_by_early_stopping(given: Any) -> Any:
        """Early stopping selects on held-out rows, at the evaluations that the user asked for."""
        if not given.get("early_stopping"):
            return given
        interval = given.get("select_every") or given.get("eval_every")
        return {"select_on": "holdout", **given, **({"select_every": interval} if interval else {})}

    @field_validator("validation")
    @staticmethod
    def _fraction_or_file(value: Any) -> Any:
        try:
            fraction = float(value)
        except (TypeError, ValueError):
            return value
        if not 0 <= fraction < 1:
            raise ValueError("give a file, or a fraction from 0 up to but not including 1")
        return fraction

    @field_validator("select_every", "eval_every", mode="wrap")
    @staticmethod
    def _steps_or_epoch(value: Any, parse_interval: Any) -> Any:
        try:
            return parse_interval(value)
        except ValidationError:
            raise ValueError("give a whole number of steps above 0, or the word epoch") from None

    @field_validator("target_accuracy", mode="wrap")
    @staticmethod
    def _percentage(value: Any, parse_number: Any) -> Any:
        value = parse_number(value.strip().removesuffix("%") if isinstance(value, str) else value)
        if value is not None and not 1 < value < 100:
            raise ValueError("give a percentage above 1 and below 100, such as 97")
        return value

    @field_validator("label_range", mode="wrap")
    @staticmethod
    def _rising_pair(value: Any, parse_pair: Any) -> Any:
        ends = value.split(",") if isinstance(value, str) else value
        if isinstance(ends, list | tuple) and len(ends) != 2:
            raise ValueError("give the lowest and the highest label, as in 0,100")
        if (ends := parse_pair(ends)) and ends[0] >= ends[1]:
            raise ValueError("the first number must be below the second")
        return ends

    @property
    def automatic(self) -> bool:
        """Whether the user left both the model and the method to the automatic choice."""
        settled = (self.model, self.method, self.init_from, self.epsilon, self.simulate_clients, self.rounds)
        return not self.teacher and all(option is None for option in settled)

    @property
    def columns(self) -> list[str]:
        """The extra table columns that methods read, each named by a method's `column` option."""
        return [settings["column"] for settings in self.options.values() if settings.get("column")]

    def identity(self) -> dict[str, Any]:
        """Return the options that must be the same for `--resume` to continue a run."""
        return self.model_dump(mode="json", exclude={*MACHINE_OPTIONS, "public_start"}, exclude_defaults=True)

    def replace(self, **changes: Any) -> "TrainArguments":
        """Return a copy with some options changed."""
        return self.model_copy(update=changes)


def validated(schema: type[_Model], values: Mapping[str, Any], *, piece: str | None = None) -> _Model:
    """Return `values` as a `schema`, or raise one error that names every fault.

    Args:
        schema: The pydantic model that declares the options.
        values: The options as given.
        piece: The method that the options belong to, if they came from `--set`.
    """
    try:
        return schema(**values)
    except ValidationError as error:
        faults = {}
        for fault in error.errors():
            key = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                raise _unknown_option(key, schema, piece) from None
            name = f"{piece}.{key}" if piece else flag(key)
            reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if key in values:  # A fault in any other option repeats that of the one that implied it.
                faults[key] = f"{name} is {values[key]!r}: {reason}."
            elif fault["type"] == "missing":
                faults[key] = f"{name} has no default, so give it a value."
        raise UsageError("bad_option", " ".join(faults.values())) from None


def _unknown_option(key: str, schema: type[BaseModel], piece: str | None) -> UsageError:
    if piece:
        return unknown("option", f"{piece}.{key}", [f"{piece}.{name}" for name in schema.model_fields])
    if (ours := USUAL_NAMES.get(key)) in (*schema.model_fields, "out", "resume"):
        return UsageError("unknown_option", f"Unknown option {key!r}. Use {ours} ({flag(ours)}) for that.")
    return unknown("option", key, [*schema.model_fields, *TableOptions.__annotations__])


def parse(schema: type[_Model], given: Mapping[str, Any]) -> tuple[_Model, TableOptions]:
    """Split keyword arguments into a validated `schema` and the options for reading a table.

    An argument that is None counts as not given.
    """
    present = {key: value for key, value in given.items() if value is not None}
    table: Any = {key: present.pop(key) for key in TableOptions.__annotations__ if key in present}
    return validated(schema, present), table
