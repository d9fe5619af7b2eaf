"""The messages between the coordinator and a site. Each is a header of one JSON line, and then safetensors.

Neither side trusts the other, so every field has bounds, and a site's refusal is a code with fixed wording.
"""

from collections.abc import Container
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gluetune.data.tables.declaration import declare
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import PinnedModel
from gluetune.sites.flower.ipc import FAILED
from gluetune.sites.folders import MAX_SITES
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Kind, Task

if TYPE_CHECKING:
    from gluetune.training.checkpoints import Tensors

MAX_LOSS = 1e30
_MAX_HEADER_BYTES = 1 << 20
_OVERHEAD_BYTES_PER_TENSOR = 1000

REFUSALS = {
    "unreadable": "it cannot read the request, so install the same version of gluetune at both ends",
    "task": "its rows are for another task",
    "labels": "it has labels that are not among --classes",
    "model": "it does not allow the model, or cannot load it (see --model of `federate join`)",
    "recipe": "it does not accept the method or its options",
    "tensors": "the weights do not fit the method (with --init-from, keep the earlier run's method)",
    "not_private": "it has a --max-epsilon, so it trains only with --epsilon",
    "budget": "the work would take it past its --max-epsilon, or the budget is impossible for its rows",
    "failed": FAILED,
}


class Refusal(Exception):
    """Raised when a site declines a request. Its `code` in `REFUSALS` is sent; `detail` is only logged."""

    def __init__(self, code: str, detail: object = "") -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, str(detail)


def _one_of(names: Container[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError("it is not a known name")
        return name

    return AfterValidator(check)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class TaskForm(_Strict):
    """The kind of rows that a site holds, such as pairs of texts with classes. It reveals no content."""

    benchmark: Annotated[str, _one_of(set(BENCHMARKS))] | None = None
    kind: Kind
    paired: bool

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(benchmark=None if task.columns else task.name, kind=task.kind, paired=len(task.inputs) > 1)

    def __str__(self) -> str:
        texts = "pairs of texts" if self.paired else "single texts"
        return self.benchmark or f"{texts} with --kind {self.kind}"


class TaskDeclaration(_Strict):
    """The little that a site is told about a task. It builds the rest, such as the prompts, by itself."""

    form: TaskForm
    classes: tuple[Annotated[str, Field(max_length=1000)], ...] = Field((), max_length=10_000)
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(form=TaskForm.of(task), classes=task.classes, bounds=task.bounds)

    def to_task(self, name: str) -> Task:
        """Return the declared benchmark's task, or else build a table's task that is called `name`."""
        if self.form.benchmark:
            return BENCHMARKS[self.form.benchmark].task
        roles = ("text", "text_pair", "label") if self.form.paired else ("text", "label")
        task = declare(name, self.form.kind, self.classes, {role: (role,) for role in roles})
        return replace(task, bounds=self.bounds)


class Plan(_Strict):
    """The settings of a federated run, which the coordinator repeats in every round."""

    task: TaskDeclaration
    recipe: Recipe
    backbone: PinnedModel
    sites: int = Field(ge=1, le=MAX_SITES)


class Request(_Strict):
    """The header of the coordinator's message, which asks a site to train one round of a plan.

    With no `round`, it asks whether the site would take part. With no `plan`, it asks what the site holds.
    """

    format: Literal[1] = 1
    plan: Plan | None = None
    round: Annotated[int, Field(ge=0)] | None = None
    #: The run is being resumed, so some of its steps may be in the site's ledger already.
    resumed: bool = False


class PrivacySpending(_Strict):
    """A site's DP-SGD parameters for this run, and the ε that its rows have spent in all runs."""

    noise_multiplier: float = Field(ge=0.01, le=1e6)
    sample_rate: float = Field(ge=1e-12, le=1)
    total_epsilon: float = Field(ge=0)


class Reply(_Strict):
    """The header of a site's message. After a round, the trained weights follow it."""

    format: Literal[1] = 1
    refusal: Annotated[str, _one_of(REFUSALS)] | None = None
    form: TaskForm
    rows: int = Field(ge=1, le=10**10)
    loss: Annotated[float, Field(ge=-MAX_LOSS, le=MAX_LOSS)] | None = None
    spending: PrivacySpending | None = None


_Header = TypeVar("_Header", Request, Reply)


def encode(header: Request | Reply, tensors: "Tensors | None" = None) -> bytes:
    """Return the bytes of a message with `header` and, optionally, weights."""
    line = header.model_dump_json().encode() + b"\n"
    if tensors is None:
        return line

    from safetensors.torch import save

    return line + save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def decode_header(schema: type[_Header], message: bytes) -> _Header:
    """Return the header of `message` as a `Request` or a `Reply`. Raises ValueError if it is not one."""
    return schema.model_validate_json(message[: message.index(b"\n", 0, _MAX_HEADER_BYTES)])


def decode_tensors(message: bytes, expected: "Tensors") -> "Tensors":
    """Return the tensors in `message`, or none if they are damaged or much larger than `expected`."""
    from safetensors.torch import load

    start = message.index(b"\n") + 1
    if len(message) - start > sum(tensor.nbytes + _OVERHEAD_BYTES_PER_TENSOR for tensor in expected.values()):
        return {}
    try:
        return load(message[start:])
    except Exception:  # Both the parser and torch raise errors of many types for a strange dtype or shape.
        return {}
