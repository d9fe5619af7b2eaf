"""Measuring one step's rows, at the weights or beside them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gluetune.analysis.scoring import headline
from gluetune.backbones.matmul import scoring_only
from gluetune.backbones.transformer import Transformer
from gluetune.core import distributed
from gluetune.core.batch import Batch
from gluetune.core.forward import Edit, Site
from gluetune.core.interfaces import Loss
from gluetune.core.model import Model
from gluetune.core.substitution import Substitute, Substitution
from gluetune.data.dataset import Split
from gluetune.methods.zeroth_order.directions import Direction, Shifted
from gluetune.readouts.prompted import Prompted
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Example, Label, Task

Substitutes = Callable[[str, nn.Parameter], Tensor | Substitute]


@dataclass(frozen=True)
class ProbedLoss:
    """`probe(Δ, ε)` is L(θ + εΔ), the mean over all processes' rows. Dropout is off; no buffer changes."""

    model: Model
    loss: Loss
    batches: Sequence[Batch]
    parameters: Mapping[str, nn.Parameter]

    def __call__(self, direction: Direction | None = None, offset: float = 0.0) -> float:
        return self.through(_shifted(direction, offset))

    def through(self, weights: Substitutes | None, edits: Mapping[Site, Edit] | None = None) -> float:
        rows = sum(map(len, self.batches))
        summed, count = distributed.all_reduce(
            torch.tensor([self._sum(weights, edits), rows], dtype=torch.float64)
        )
        return float(summed / count)

    def scores(self, batch: Batch, direction: Direction | None = None, offset: float = 0.0) -> Tensor:
        with self._passing(batch, _shifted(direction, offset)):
            return self.model.facing(batch.task)(batch).scores

    def _sum(self, weights: Substitutes | None, edits: Mapping[Site, Edit] | None) -> float:
        summed = 0.0
        for batch in self.batches:
            with self._passing(batch, weights):
                losses = self.loss(batch, dropout=None, edits=edits)
            summed += float(losses.cpu().double().sum())
        return summed

    @contextmanager
    def _passing(self, batch: Batch, weights: Substitutes | None) -> Iterator[None]:
        """The substitution spans the loss, so that a term which reads weights or runs a pass sees it too."""
        readout, backbone = self.model.readouts[batch.task], self.model.backbone
        with ExitStack() as context:
            if isinstance(readout, Prompted) and isinstance(backbone, Transformer) and readout.shortlist:
                head = backbone.hf_model.get_output_embeddings()
                if isinstance(head, nn.Linear):
                    context.enter_context(scoring_only(head, readout.shortlist))
            if weights:
                context.enter_context(Substitution(self.parameters, weights))
            yield


@dataclass(frozen=True)
class ProbedMetric(ProbedLoss):
    """L is each task's shortfall on its metric, over all of this process's micro-batches together."""

    #: The headline metric, where it is not the task's own.
    metric: str | None

    def _sum(self, weights: Substitutes | None, edits: Mapping[Site, Edit] | None) -> float:
        answered: dict[str, list[tuple[Example, Label]]] = defaultdict(list)
        summed = 0.0
        for batch in self.batches:
            model = self.model.facing(batch.task)
            with self._passing(batch, weights):
                run = model(batch, edits=edits)
                terms = sum(part.term(model, run) for part in model.parts.values())
            summed += float(torch.as_tensor(terms, dtype=run.scores.dtype).expand(len(batch)).sum())
            predictions = model.readout.answer.predictions(run.scores, batch.examples)
            answered[batch.task] += zip(batch.examples, (own.prediction for own in predictions), strict=True)
        for task, pairs in answered.items():
            summed += len(pairs) * self._shortfall(self.model.readouts[task].task, pairs)
        return summed

    def _shortfall(self, task: Task, pairs: Sequence[tuple[Example, Label]]) -> float:
        """1 − score / 100, or an error as it is. An undefined score, like one row's correlation, is 0."""
        # A batch may hold a row twice.
        examples = [replace(example, id=str(place)) for place, (example, _) in enumerate(pairs)]
        scored = [(Split("train", examples, len(examples)), [label for _, label in pairs])]
        score = headline(task, scored, self.metric) or 0.0
        return 1 - score / 100 if headline_metrics(task, self.metric)[0].higher_is_better else score


def _shifted(direction: Direction | None, offset: float) -> Substitutes | None:
    if direction is None:
        return None
    return lambda name, parameter: Shifted(parameter, direction[name], offset)
