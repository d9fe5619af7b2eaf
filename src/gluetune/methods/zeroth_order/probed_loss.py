"""The objective of a zeroth-order step, as a function of a perturbation of the weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gluetune.analysis.scoring import headline
from gluetune.backbones.matmul import restricted_vocabulary
from gluetune.backbones.transformer import Transformer
from gluetune.core import distributed
from gluetune.core.batch import Batch
from gluetune.core.forward import Edit, Site
from gluetune.core.interfaces import Loss
from gluetune.core.model import Model
from gluetune.core.substitution import Substitute, Substitution
from gluetune.data.dataset import Split
from gluetune.methods.zeroth_order.directions import Direction, PerturbedWeight
from gluetune.readouts.prompted import Prompted
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Example, Label, Task

Substituter = Callable[[str, nn.Parameter], Tensor | Substitute]


@dataclass(frozen=True)
class ProbedLoss:
    """The mean loss on one step's rows, over all ranks. `probe(Δ, ε)` returns L(θ + εΔ).

    Dropout is off in these passes, and they change no buffer.
    """

    model: Model
    loss: Loss
    batches: Sequence[Batch]
    parameters: Mapping[str, nn.Parameter]

    def __call__(self, direction: Direction | None = None, offset: float = 0.0) -> float:
        return self.evaluate(_perturbed(direction, offset))

    def evaluate(self, weights: Substituter | None, edits: Mapping[Site, Edit] | None = None) -> float:
        """Return the mean loss when each parameter is replaced by `weights(name, parameter)`."""
        local = torch.tensor([self._sum(weights, edits), sum(map(len, self.batches))], dtype=torch.float64)
        summed, count = distributed.all_reduce(local)
        return float(summed / count)

    def scores(self, batch: Batch, direction: Direction | None = None, offset: float = 0.0) -> Tensor:
        """Return the logits for `batch`, `[E, answers]`, at the weights θ + offset · Δ."""
        with self._substituted(batch, _perturbed(direction, offset)):
            return self.model.for_task(batch.task)(batch).scores

    def _sum(self, weights: Substituter | None, edits: Mapping[Site, Edit] | None) -> float:
        summed = 0.0
        for batch in self.batches:
            with self._substituted(batch, weights):
                losses = self.loss(batch, dropout=None, edits=edits)
            summed += float(losses.cpu().double().sum())
        return summed

    @contextmanager
    def _substituted(self, batch: Batch, weights: Substituter | None) -> Iterator[None]:
        """Substitute `weights` in this block, and compute only the vocabulary logits that are needed.

        The block spans the whole loss, so that a term that reads weights or runs a pass is perturbed too.
        """
        readout, backbone = self.model.readouts[batch.task], self.model.backbone
        with ExitStack() as context:
            if (
                isinstance(readout, Prompted)
                and isinstance(backbone, Transformer)
                and readout.label_token_ids
            ):
                head = backbone.hf_model.get_output_embeddings()
                if isinstance(head, nn.Linear):
                    context.enter_context(restricted_vocabulary(head, readout.label_token_ids))
            if weights:
                context.enter_context(Substitution(self.parameters, weights))
            yield


@dataclass(frozen=True)
class ProbedMetric(ProbedLoss):
    """An objective that uses each task's metric in place of its loss, over all this rank's micro-batches.

    Attributes:
        metric: The metric that `--metric` names, or None for the task's default.
    """

    metric: str | None

    def _sum(self, weights: Substituter | None, edits: Mapping[Site, Edit] | None) -> float:
        answered: dict[str, list[tuple[Example, Label]]] = defaultdict(list)
        summed = 0.0
        for batch in self.batches:
            model = self.model.for_task(batch.task)
            with self._substituted(batch, weights):
                run = model(batch, edits=edits)
                terms = sum(part.term(model, run) for part in model.parts.values())
            summed += float(torch.as_tensor(terms, dtype=run.scores.dtype).expand(len(batch)).sum())
            predictions = model.readout.answer.predictions(run.scores, batch.examples)
            answered[batch.task] += zip(batch.examples, (row.prediction for row in predictions), strict=True)
        for task, pairs in answered.items():
            summed += len(pairs) * self._shortfall(self.model.readouts[task].task, pairs)
        return summed

    def _shortfall(self, task: Task, pairs: Sequence[tuple[Example, Label]]) -> float:
        """Return `1 − score / 100`, or an error metric as it is. An undefined score counts as 0."""
        # The examples get new ids, because a batch may hold one of them twice.
        examples = [replace(example, id=str(index)) for index, (example, _) in enumerate(pairs)]
        scored = [(Split("train", examples, len(examples)), [label for _, label in pairs])]
        score = headline(task, scored, self.metric) or 0.0
        return 1 - score / 100 if headline_metrics(task, self.metric)[0].higher_is_better else score


def _perturbed(direction: Direction | None, offset: float) -> Substituter | None:
    if direction is None:
        return None
    return lambda name, parameter: PerturbedWeight(parameter, direction[name], offset)
