"""What a method may ask for before it trains.

`Spec.stages` is a function from its options and a `StageRunner` to a `Start`.
`Spec.rows` is one from the same arguments to the training rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pydantic import Field

from gluetune.recipes.recipe import Recipe
from gluetune.recipes.spec import Options
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Example, Prediction, Task

if TYPE_CHECKING:
    from gluetune.core.model import Model


class StagedOptions(Options):
    source_steps: int | None = Field(None, ge=0)
    """Each earlier stage's steps. Unless given, as many as a run would take, and at most --steps."""
    source_epochs: float | None = Field(None, gt=0)
    """Each earlier stage's passes over its rows, in place of that."""
    source_limit: int | None = Field(None, ge=1)
    """The rows of each source. Unless given, --limit."""
    source_lr: float | None = Field(None, gt=0)
    """The earlier stages' rate. --lr is the last stage's alone."""
    source_seed: int = Field(0, ge=0)
    """The earlier stages' seed. It does not follow --seed, so that all seeds share the sources."""
    sources: tuple[str, ...] = ()
    """The sources' names, which the run fills in. Choose them with --source."""


@dataclass(frozen=True)
class Source:
    """Rows to learn from, or a finished run that has learned them."""

    name: str
    #: Where the rows are, if that is known.
    address: str | None = None
    run: RunFolder | None = None
    #: These are the rows of one of the final run's own tasks.
    is_target: bool = False


@dataclass(frozen=True, eq=False)
class Stage:
    """One run that a method needs first."""

    #: A part. The final run's readout comes with it, unless the stage reads text.
    method: str
    tasks: Sequence[Source]
    options: Mapping[str, Any] = field(default_factory=dict)
    #: What the stage is given as its own --source.
    after: Sequence["Stage | Source"] = ()
    #: `source`: held-out rows choose its checkpoint. `early`: the first `steps` of a longer run.
    #: `trial`: trained as the final run would be, and scored on held-out training rows.
    #: `text`: labels are not read, and each text is paired with one from `general`.
    kind: Literal["source", "early", "trial", "text"] = "source"
    steps: int | None = None
    general: Source | None = None


@dataclass(frozen=True)
class Start:
    """What the final run begins with."""

    #: They reach `Part.prepare` as `Lesson.sources`.
    runs: Sequence[RunFolder]
    #: What they learned from, for the protocol and for the option `sources`.
    names: Sequence[str]
    #: Further options of the part, which are now settled.
    options: Mapping[str, Any] = field(default_factory=dict)


class StageRunner(Protocol):
    #: The final run's.
    recipe: Recipe
    #: Its own tasks, and their rows.
    tasks: Sequence[Task]
    targets: Sequence[Source]
    #: What --source names.
    given: Sequence[Source]
    #: The final run's training rows.
    rows: Sequence[Example]

    def unlabelled(self, address: str) -> list[Example]:
        """The rows of a file or a task, in the first task's shape, apart from any that will be scored."""

    def taught(self, examples: Sequence[Example]) -> list[Prediction | None]:
        """The teachers' answers, with None for the rows of a task that has no teacher."""

    def remembered(self, title: str, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` returns, as JSON, made once for this `key` and these training rows."""

    def load(self, run: RunFolder) -> "Model": ...

    def source(self, spelled: str) -> Source:
        """A task, a file or a run, as a user would name it."""

    def train(self, needs: Sequence[Stage | Source]) -> list[RunFolder]:
        """A finished run for each. Those that the cache lacks are announced together, and then trained."""
