"""The options of `train`, and the errors that name a faulty one."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError, unknown
from gluetune.recipes.recipe import SelectOn

_Model = TypeVar("_Model", bound=BaseModel)
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)?\s*(h|m|min|s)\s*)+", value.strip().lower()):
        raise ValueError("give a number with its unit, such as 90s, 15m or 1h30m")
    return sum(
        float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)\s*([hms])", value.lower())
    )


def _not_fp16(value: Any) -> Any:
    if value in ("fp16", "float16"):
        raise ValueError("fp16 overflows in T5 and others; use bf16, which is as small")
    return value


def _fraction_or_file(value: float | str) -> float | str:
    try:
        fraction = float(value)
    except ValueError:
        return value
    if not 0 <= fraction < 1:
        raise ValueError("give a file, or a fraction from 0 up to but not including 1")
    return fraction


def _pair(value: Any) -> Any:
    ends = value.split(",") if isinstance(value, str) else value
    if isinstance(ends, list | tuple) and len(ends) != 2:
        raise ValueError("give the lowest and the highest label, as in 0,100")
    return ends


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("the first number must be below the second")
    return ends


_AS_TEXT = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | os.PathLike) else value)
Count = Annotated[int, Field(gt=0)]
Seed = Annotated[int, Field(ge=0)]
PathText = Annotated[str, _AS_TEXT]
PathLike = str | os.PathLike[str]


class Permissions(TypedDict):
    trust_remote_code: bool
    allow_pickle: bool


class Keywords(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Runtime(Keywords):
    """How a model is loaded and run."""

    batch_size: Count | None = None
    max_length: Count | None = None
    device: str | None = None
    precision: Annotated[Literal["auto", "fp32", "bf16"], BeforeValidator(_not_fp16)] = "auto"
    trust_remote_code: bool = False
    allow_pickle: bool = False
    plugin: Annotated[list[PathText], _AS_LIST] = []
    base_model: Annotated[list[PathText], _AS_LIST] = []

    @property
    def permissions(self) -> Permissions:
        return {"trust_remote_code": self.trust_remote_code, "allow_pickle": self.allow_pickle}


class TrainArguments(Runtime):
    model: PathText | None = None
    method: str | None = None
    options: dict[str, dict[str, Any]] = {}
    seed: Seed = 0
    data_seed: Seed = 0
    epochs: Annotated[float, Field(gt=0)] | None = None
    steps: Annotated[int, Field(ge=0)] | None = None
    time_limit: Annotated[float, Field(gt=0), BeforeValidator(as_seconds)] | None = None
    lr: Annotated[float, Field(ge=0)] | None = None
    micro_batch_size: Count | None = None
    recompute: bool = False
    checkpoint_every: Count | None = None
    train_split: str | None = None
    limit: Count | None = None
    shots: Count | None = None
    validation: Annotated[float | str, _AS_TEXT, AfterValidator(_fraction_or_file)] | None = None
    select_on: SelectOn = "none"
    metric: str | None = None
    init_from: PathText | None = None
    teacher: Annotated[list[PathText], _AS_LIST] = []
    source: Annotated[list[PathText], _AS_LIST] = []
    epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    label_range: Annotated[tuple[float, float], BeforeValidator(_pair), AfterValidator(_rising)] | None = None
    public_start: bool = False
    simulate_clients: Count | None = None
    rounds: Count | None = None
    local_steps: Count | None = None
    data_dir: Path | None = None

    @property
    def automatic(self) -> bool:
        settled = (self.model, self.method, self.init_from, self.epsilon, self.simulate_clients, self.rounds)
        return not self.teacher and all(option is None for option in settled)

    @property
    def columns(self) -> list[str]:
        """A piece that reads one of a table's further columns names it in its option `column`."""
        return [own["column"] for own in self.options.values() if own.get("column")]

    def identity(self) -> dict[str, Any]:
        """What must be the same for `--resume` to continue a run. The rest suits the machine."""
        machine = {"device", "micro_batch_size", "recompute", "checkpoint_every", "plugin", "data_dir"}
        machine |= {"base_model", "public_start", *self.permissions}
        return self.model_dump(mode="json", exclude=machine, exclude_defaults=True)


def validated(schema: type[_Model], values: Mapping[str, Any], *, piece: str | None = None) -> _Model:
    """`values` as a `schema`, or one error that names every fault as the user would spell it."""
    try:
        return schema(**values)
    except ValidationError as error:
        faults = {}
        for fault in error.errors():
            key = str(fault["loc"][0])
            if fault["type"] == "extra_forbidden":
                prefix = f"{piece}." if piece else ""
                names = [*schema.model_fields, *([] if piece else TableOptions.__annotations__)]
                known = [prefix + name for name in names]
                raise unknown("option", prefix + key, known) from None
            name = f"{piece}.{key}" if piece else flag(key)
            reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            faults[key] = f"{name} is {values.get(key, 'missing')!r}: {reason}."
        raise UsageError("bad_option", " ".join(faults.values())) from None


def parse(schema: type[_Model], given: Mapping[str, Any]) -> tuple[_Model, TableOptions]:
    """Keyword arguments as a `schema`, and apart from it those that say how to read a table."""
    present = {key: value for key, value in given.items() if value is not None}
    table: Any = {key: present.pop(key) for key in TableOptions.__annotations__ if key in present}
    return validated(schema, present), table
