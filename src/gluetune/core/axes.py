"""The axes along which methods differ. A method is a choice of one or more pieces on each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn

from gluetune.core.batch import Batch, Encoded
from gluetune.core.passes import EMBEDDINGS, Clock, Edit, Pass, Site, Weights
from gluetune.data.dataset import Split
from gluetune.runs import record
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
        return whole.chunk(self.shares)[self.share]


class Backbone(nn.Module, ABC):
    """Turns tokens into one row of outputs per position read, or per line where none is."""

    #: The names of the weights that the base checkpoint lacks, or no longer holds the values of.
    altered: set[str]
    #: False where the work is done by the host whatever devices there are.
    accelerated = True
    #: Whether the last block may leave out the tokens that nothing reads.
    skips_unread_tokens = True

    @abstractmethod
    def forward(self, run: Pass) -> Tensor: ...

    @abstractmethod
    def weights(self) -> dict[str, nn.Parameter]:
        """Every parameter once, under a name that does not depend on the readout."""

    def narrow_frozen_weights(self) -> None:
        """Called when passes will run in bf16, once it is settled what trains."""

    def mark_altered(self, weight: Tensor) -> None:
        self.altered.update(name for name, own in self.weights().items() if own is weight)

    def recompute_activations(self) -> None:
        """Trade time for memory in the backward pass."""

    def sites(self, kind: str) -> Mapping[Site, Projection]:
        return {}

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

    def divergence(self, scores: Tensor, others: Tensor) -> Tensor:
        """[E], the distance both ways."""
        return self.distance(scores, others) + self.distance(others, scores)

    @abstractmethod
    def predictions(self, scores: Tensor, examples: Sequence[Example]) -> list[Prediction]: ...


class Readout(nn.Module, ABC):
    """Puts a task's examples to a backbone, and turns its outputs into scores."""

    task: Task
    answer: Answer

    @abstractmethod
    def load_backbone(self) -> Backbone:
        """The backbone whose outputs this reads. New weights, the readout's too, are made here."""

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

    A part's own parameters and buffers are saved with the run.
    """

    def __init__(self, options: Any) -> None:
        super().__init__()
        self.options = options

    def attach(self, model: "Model") -> None:
        """Make parameters, edit sites and set `requires_grad`. The backbone starts frozen."""

    def prepare(self, model: "Model", lesson: Lesson) -> None:
        """Runs once before the first step, for weights that start from the data."""

    def term(self, model: "Model", run: Pass) -> Tensor | float:
        """[E], added to each example's loss. It may call the model again."""
        return 0.0

    def after(self, model: "Model", clock: Clock) -> None:
        """Runs when a step has updated the weights."""

    def finish(self, model: "Model", lesson: Lesson) -> None:
        """Runs whenever training pauses or ends and the model is about to be scored."""

    def fold(self, model: "Model") -> bool:
        """Write the part's effect into the backbone's weights and stop editing, if that can be done."""
        return not self.state_dict()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs and prediction does not."""
        return {}


class Loss(Protocol):
    def __call__(self, batch: Batch, *, dropout: int | None, weights: Weights | None = None) -> Tensor:
        """[E], each example's task loss plus the parts' terms."""


#: The rows of a step, as a function of the clock alone, so that resuming needs no state.
Feed = Callable[[Clock], Sequence[Example]]


class Step(ABC):
    """Turns the micro-batches of one batch into one update."""

    def __init__(self, options: Any, parameters: Mapping[str, nn.Parameter], rate: float, seed: int) -> None:
        self.options = options
        self.parameters = parameters
        self.rate = rate
        self.seed = seed

    @abstractmethod
    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor:
        """Update the parameters, and return the batch's mean loss."""

    def state(self) -> dict[str, Tensor]:
        """What resuming needs."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
