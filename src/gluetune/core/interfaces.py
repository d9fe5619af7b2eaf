"""The axes along which methods differ. A method is a choice of one or more pieces on each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn

from gluetune.core.batch import Batch, Encoded
from gluetune.core.forward import EMBEDDINGS, Clock, Edit, Pass, Site, Weights
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.recipes.recipe import Recipe
from gluetune.runs import record
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Example, Prediction, Task

if TYPE_CHECKING:
    from gluetune.core.model import Model


#: The score of an answer that an example does not have. Finite, so that differences stay defined.
ABSENT = -1e9


class Lesson(NamedTuple):
    """What a part is told of the data."""

    rows: Split
    data_seed: int
    #: The headline metric, where it is not the task's own.
    metric: str | None
    #: Where a part that learns from the rows says so.
    protocol: record.Protocol
    #: The finished runs of a staged method's earlier stages.
    sources: Sequence[RunFolder] = ()
    #: Loads a task's teacher, for a method that needs more of it than its answers.
    teacher: "Callable[[Task], Model] | None" = None
    #: The rows that will be scored. Only their words may be looked at.
    scored: Sequence[Example] = ()


@dataclass
class Findings:
    """What the pieces have to say of a finished run."""

    #: Kept in `run.json`, for the report.
    figures: record.Json = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class Projection:
    """A linear layer at a site. Where query, key and value are fused, it is one `share` of the module."""

    module: Any
    share: int = 0
    shares: int = 1

    @property
    def weight(self) -> Tensor:
        """A view of the weights as `[outputs, inputs]`, which is not how GPT-2 stores them."""
        whole = self.module.weight if isinstance(self.module, nn.Linear) else self.module.weight.T
        return whole.chunk(self.shares)[self.share] if self.shares > 1 else whole

    @property
    def bias(self) -> Tensor | None:
        return None if self.module.bias is None else self.module.bias.chunk(self.shares)[self.share]


class Backbone(nn.Module, ABC):
    """Turns tokens into one row of outputs per position read, or per line where none is."""

    #: The names of the weights that the base checkpoint lacks, or no longer holds the values of.
    altered: set[str]
    #: False where the work is done by the host whatever devices there are.
    accelerated = True
    #: Whether the last block may leave out the tokens that nothing reads.
    skips_unread_tokens = True
    #: In prediction, a pass takes this many times the usual tokens.
    lightness = 1
    #: Whether the backward pass computes the activations again.
    recomputes = False

    @abstractmethod
    def forward(self, run: Pass) -> Tensor: ...

    @abstractmethod
    def weights(self) -> dict[str, nn.Parameter]:
        """Every parameter once, under a name that does not depend on the readout."""

    def prepare(self, lesson: Lesson) -> None:
        """Runs once before any row is encoded, for a vocabulary that comes from the data."""

    def report(self, findings: Findings) -> None:
        """Runs once, when the model has been scored."""

    def narrow_frozen_weights(self) -> None:
        """Called when passes will run in bf16, once it is settled what trains."""

    def mark_altered(self, weight: Tensor) -> None:
        self.altered.update(name for name, own in self.weights().items() if own is weight)

    def turn_off_dropout(self) -> None:
        """In every pass from now on."""

    def recompute_activations(self) -> None:
        """Trade time for memory in the backward pass."""

    def sites(self, kind: str) -> Mapping[Site, Projection]:
        return {}

    def norms(self) -> list[nn.Module]:
        """The normalisation layers, apart from any in a head."""
        return []

    def tokenise(self, text: str) -> list[int]:
        raise KeyError(EMBEDDINGS)

    def embed(self, ids: Tensor) -> Tensor:
        """What the `embeddings` site makes of `ids` when nothing edits it."""
        raise KeyError(EMBEDDINGS)

    def edit(self, site: Site, edit: Edit) -> None:
        """Apply `edit` in every pass from now on, outside the site's earlier edits."""
        raise KeyError(site)


class Answer(nn.Module, ABC):
    """What `[E, answers]` scores mean, for one kind of answer."""

    @abstractmethod
    def gold(self, examples: Sequence[Example]) -> Tensor: ...

    @abstractmethod
    def loss(self, scores: Tensor, gold: Tensor) -> Tensor:
        """[E]"""

    @abstractmethod
    def distance(self, scores: Tensor, target: Tensor) -> Tensor:
        """[E], how far `scores` lie from the `target` scores: KL(target ‖ scores), or half a squared gap."""

    @abstractmethod
    def scores_for(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Tensor:
        """[E, answers], scores that would give another model's `predictions`."""

    def divergence(self, scores: Tensor, others: Tensor) -> Tensor:
        """[E], the distance both ways."""
        return self.distance(scores, others) + self.distance(others, scores)

    @abstractmethod
    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]: ...


class Readout(nn.Module, ABC):
    """Puts a task's examples to a backbone, and turns its outputs into scores."""

    task: Task
    answer: Answer
    #: Its loss sets a batch's rows against each other, so a batch is cut up only if the user says so.
    compares_rows = False

    @abstractmethod
    def load_backbone(self) -> Backbone:
        """The backbone whose outputs this reads."""

    def attach(self, backbone: Backbone) -> None:
        """Make the readout's own weights. Another task's readout may have loaded `backbone`."""

    def prepare(self, lesson: Lesson) -> None:
        """Runs once before any row is encoded, for a prompt that comes from the data."""

    def leave_room(self, tokens: int, option: str) -> None:
        """Keep each line this much shorter than the length limit, or refuse the `option` that asks for it."""

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[Encoded]: ...

    @abstractmethod
    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        """[E, answers]"""

    def loss(self, run: Pass) -> Tensor:
        """[E]"""
        return self.answer.loss(run.scores, run.batch.columns["gold"])


class Part(nn.Module):
    """Chooses what trains, adds to the model, or adds to the loss. Every hook is optional.

    A part's own parameters and buffers are saved with the run, unless only training needs the part.
    """

    def __init__(self, options: Any) -> None:
        super().__init__()
        self.options = options

    def attach(self, model: "Model") -> None:
        """Make parameters, edit sites and set `requires_grad`. The backbone starts frozen."""

    def prepare(self, model: "Model", lesson: Lesson) -> None:
        """Runs once before the first step, for weights that start from the data.

        For a part that only training needs, it also runs whenever training resumes.
        """

    def lr_multipliers(self, model: "Model") -> Mapping[nn.Parameter, float]:
        """The parameters that learn at another multiple of the run's rate than 1."""
        return {}

    def inactive_parameters(self, model: "Model", clock: Clock) -> Iterable[nn.Parameter]:
        """The trained parameters that sit this step out."""
        return ()

    def adjust_logits(self, run: Pass) -> Tensor:
        """May change the readout's scores, in every pass."""
        return run.scores

    def weigh(self, model: "Model", run: Pass) -> Tensor | float:
        """Multiplies the task's own loss: [E], or a number."""
        return 1.0

    def term(self, model: "Model", run: Pass) -> Tensor | float:
        """Added to each loss: [E], or a scalar if it mixes examples. It may call the model again."""
        return 0.0

    def transform_gradients(self, model: "Model") -> None:
        """May change the gradients, after any noise and before the optimiser sees them."""

    def after(self, model: "Model", clock: Clock, forget: Callable[[nn.Parameter], None]) -> None:
        """Runs when a step has updated the weights. `forget` clears a parameter's optimiser state."""

    def log_metrics(self) -> record.Json:
        """Goes into the log's line for the step just made."""
        return {}

    def finish(self, model: "Model", lesson: Lesson) -> None:
        """Runs whenever training pauses or ends and the model is about to be scored."""

    def predicting(self) -> AbstractContextManager[None]:
        """Surrounds the passes over one set of rows. What adapts to those rows is put back at its end."""
        return nullcontext()

    def report(self, model: "Model", findings: Findings) -> None:
        """Runs once, when the model has been scored."""

    def merge(self, model: "Model") -> bool:
        """Write the part's effect into the backbone's weights and stop editing, if that can be done."""
        return not self.state_dict()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs and prediction does not."""
        return {}


class Loss(Protocol):
    def __call__(
        self,
        batch: Batch,
        *,
        dropout: int | None,
        edits: Mapping[Site, Edit] | None = None,
        weights: Weights | None = None,
        commit: bool = False,
    ) -> Tensor:
        """[E], each example's task loss plus the parts' terms."""


#: The rows of a step, as a function of the clock alone, so that resuming needs no state.
BatchSampler = Callable[[Clock], Sequence[Example]]


class Step(ABC):
    """Turns the micro-batches of one batch into one update."""

    model: "Model"
    recipe: Recipe

    def __init__(self, options: Any, parameters: Mapping[str, nn.Parameter], rate: float, seed: int) -> None:
        self.options = options
        self.parameters = parameters
        self.rate = rate
        self.seed = seed

    def attach(self, model: "Model", recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe

    @abstractmethod
    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor | None:
        """Update the parameters that require a gradient, and return the mean loss unless it is private.

        Under `torchrun`, `batches` are this process's share, and may be none: see `core.team`.
        """

    def measure_rate(self, loss: Loss, batches: Sequence[Batch]) -> float:
        """The default rate of a step that has the trait `measured_rate`. It must change no weight."""
        raise NotImplementedError

    def forget(self, parameter: nn.Parameter) -> None:  # noqa: B027
        """Drop whatever past steps have left behind for `parameter`."""

    def report(self, findings: Findings) -> None:  # noqa: B027
        """Runs once, after the last step."""

    def state(self) -> dict[str, Tensor]:
        """What resuming needs."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
