"""All that the coordinator and a site say to each other: a line of JSON, and then safetensors.

Neither trusts the other, so every field has bounds, and a site's refusal is a code with fixed wording.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gluetune.data.tables.declaration import declare
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import PinnedModel
from gluetune.sites.folders import MOST_SITES
from gluetune.sites.post import FAILED
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Kind, Task

if TYPE_CHECKING:
    from gluetune.training.checkpoints import Tensors

LARGEST_LOSS = 1e30
_LARGEST_HEAD = 1 << 20
_BYTES_PER_NAME = 1000

REFUSALS = {
    "unreadable": "it cannot read the order, so install the same version of gluetune at both ends",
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
    """Only the `code` leaves a site. The `detail` is for its own log."""

    def __init__(self, code: str, detail: object = "") -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, str(detail)


def _among(names: dict[str, object] | dict[str, str]) -> AfterValidator:
    def known(name: str) -> str:
        if name not in names:
            raise ValueError("it is not a known name")
        return name

    return AfterValidator(known)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class Form(_Strict):
    """What kind of rows a site holds. It says nothing of what is in them."""

    benchmark: Annotated[str, _among(dict(BENCHMARKS))] | None = None
    kind: Kind
    paired: bool

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(benchmark=None if task.columns else task.name, kind=task.kind, paired=len(task.inputs) > 1)

    def __str__(self) -> str:
        return (
            self.benchmark or f"{'pairs of texts' if self.paired else 'single texts'} with --kind {self.kind}"
        )


class Declared(_Strict):
    """A task in so few words that a site builds the rest, templates and all, by itself."""

    form: Form
    classes: tuple[Annotated[str, Field(max_length=1000)], ...] = Field((), max_length=10_000)
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(form=Form.of(task), classes=task.classes, bounds=task.bounds)

    def task(self, name: str) -> Task:
        if self.form.benchmark:
            return BENCHMARKS[self.form.benchmark].task
        columns = {role: (role,) for role in ("text", *["text_pair"] * self.form.paired, "label")}
        return replace(declare(name, self.form.kind, self.classes, columns), bounds=self.bounds)


class Plan(_Strict):
    """What stays the same through a run."""

    task: Declared
    recipe: Recipe
    backbone: PinnedModel
    sites: int = Field(ge=1, le=MOST_SITES)


class Order(_Strict):
    """With no `plan`, it asks what the site holds. With no `round`, whether the site would take part."""

    format: Literal[1] = 1
    plan: Plan | None = None
    round: Annotated[int, Field(ge=0)] | None = None
    #: Some of the run's steps may be in the ledger already.
    resumed: bool = False


class Spending(_Strict):
    noise_multiplier: float = Field(ge=0.01, le=1e6)
    sample_rate: float = Field(ge=1e-12, le=1)
    total_epsilon: float = Field(ge=0)


class Reply(_Strict):
    format: Literal[1] = 1
    refusal: Annotated[str, _among(REFUSALS)] | None = None
    form: Form
    rows: int = Field(ge=1, le=10**10)
    loss: Annotated[float, Field(ge=-LARGEST_LOSS, le=LARGEST_LOSS)] | None = None
    spending: Spending | None = None


_Head = TypeVar("_Head", Order, Reply)


def write(head: Order | Reply, tensors: "Tensors | None" = None) -> bytes:
    line = head.model_dump_json().encode() + b"\n"
    if tensors is None:
        return line

    from safetensors.torch import save

    return line + save({name: own.detach().cpu().contiguous().clone() for name, own in tensors.items()})


def read_head(schema: type[_Head], letter: bytes) -> _Head:
    """Raises ValueError."""
    return schema.model_validate_json(letter[: letter.index(b"\n", 0, _LARGEST_HEAD)])


def read_tensors(letter: bytes, most: "Tensors") -> "Tensors":
    """None at all, if they are damaged or take more room than `most` could."""
    from safetensors.torch import load

    start = letter.index(b"\n") + 1
    if len(letter) - start > sum(own.nbytes + _BYTES_PER_NAME for own in most.values()):
        return {}
    try:
        return load(letter[start:])
    except Exception:  # The parser's own error, or whatever torch makes of a strange type or shape.
        return {}
