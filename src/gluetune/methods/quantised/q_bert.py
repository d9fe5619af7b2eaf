"""Q-BERT (Shen et al. 2020)."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gluetune.core.batch import Batch
from gluetune.core.forward import Site, Where
from gluetune.core.interfaces import Findings, Lesson
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.quantised import QBertOptions
from gluetune.methods.quantised.base import AffineQuantiser
from gluetune.methods.quantised.rounding import affine
from gluetune.progress import progress
from gluetune.recipes.stages import Stage, StageRunner, Start
from gluetune.runs.record import Record

_BATCH, _MOST_BATCHES, _MOST_ITERATIONS, _SETTLED = 16, 10, 10, 0.05


def fine_tuned(options: QBertOptions, lab: StageRunner) -> Start:
    """What is measured and then quantised: a run on the same rows, or the one that --source names."""
    if len(lab.given) > 1 or not all(own.run and _is_plain_twin(own.run.read(), lab) for own in lab.given):
        raise UsageError(
            "bad_source",
            "q-bert starts from one run of --method full, with this run's readout and its classes in the "
            "same order. Give that, or drop --source.",
        )
    return Start(lab.train(lab.given or [Stage("full", lab.targets)]), [own.name for own in lab.given])


def _is_plain_twin(source: Record, lab: StageRunner) -> bool:
    """Its weights are taken over by name, so each must mean there what it means here."""
    pieces = source.recipe["pieces"]
    ours, theirs = (
        [(task.kind, task.classes, task.bounds) for task in tasks]
        for tasks in (lab.tasks, [own.task for own in source.learned])
    )
    same_readout = pieces["readout"] == lab.recipe.pieces["readout"]
    return list(pieces.get("part", ())) == ["full"] and same_readout and ours == theirs


def top_eigenvalue(loss: Callable[[], Tensor], weights: Sequence[Tensor]) -> float:
    """That of largest magnitude in the Hessian of `loss`, by power iteration."""
    slopes = torch.autograd.grad(loss(), weights, create_graph=True)
    direction, value = [torch.randn(own.shape).to(own) for own in weights], math.inf
    for _ in range(_MOST_ITERATIONS):
        if not (size := torch.nn.utils.get_total_norm(direction)):
            return 0.0
        unit = [own / size for own in direction]
        direction = list(
            torch.autograd.grad(slopes, weights, unit, retain_graph=True, materialize_grads=True)
        )
        before = value
        value = sum((own * moved).sum().item() for own, moved in zip(unit, direction, strict=True))
        if abs(value - before) <= _SETTLED * abs(value):
            break
    return value


class QBert(AffineQuantiser):
    """A block's sensitivity is `|mean λ| + std λ` over batches. The embeddings are not rounded."""

    options: QBertOptions
    #: By block. Zero, while sensitivity is being measured, turns quantisation off.
    bits: Tensor
    sensitivity: Tensor

    def attach(self, model: Model) -> None:
        super().attach(model)
        self._blocks = list(dict.fromkeys(map(_block, self.sites)))
        self.register_buffer("bits", torch.zeros(len(self._blocks), dtype=torch.int64))
        self.register_buffer("sensitivity", torch.zeros(len(self._blocks)))

    def prepare(self, model: Model, lesson: Lesson) -> None:
        for source in lesson.sources:
            live = model.tensors()
            saved = load_file(source.weights).items()
            # The source's calibration, and any rows that it shows, are in buffers and stay behind.
            model.restore({name: own for name, own in saved if isinstance(live[name], nn.Parameter)})
            self.sensitivity.copy_(self._measure(model, lesson))
            ranks = self.sensitivity.argsort(stable=True).argsort()
            fewer, more = sorted(self.options.bits)
            self.bits.copy_(torch.where(ranks < len(ranks) // 2, fewer, more))

    def _measure(self, model: Model, lesson: Lesson) -> Tensor:
        weights: dict[tuple[bool, int], dict[object, Tensor]] = defaultdict(dict)
        for site, projection in self.sites.items():
            weights[_block(site)][projection.module] = projection.module.weight
        batches, values = self._sample(model, lesson), []
        # The fused attention has no second derivative.
        with progress("Measuring", len(batches)) as show, sdpa_kernel(SDPBackend.MATH):
            for batch in batches:

                def loss(batch: Batch = batch) -> Tensor:
                    return model.facing(batch.task).readout.loss(model(batch)).mean()

                values.append([top_eigenvalue(loss, list(weights[block].values())) for block in self._blocks])
                show(len(values), "")
        table = torch.tensor(values)
        return table.mean(0).abs() + table.std(0, correction=0)

    def _sample(self, model: Model, lesson: Lesson) -> list[Batch]:
        rows = [row for row in lesson.rows.examples if row.task == lesson.rows.examples[0].task]
        count = min(math.ceil(self.options.sample * len(rows)), _BATCH * _MOST_BATCHES)
        encoded = model.readout.encode(random.Random(lesson.data_seed).sample(rows, count))
        return [
            model.batch(encoded[start : start + _BATCH], labelled=True) for start in range(0, count, _BATCH)
        ]

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        if not self.bits.any():
            return nn.functional.linear(x, weight, bias)
        return super().product(x, weight, bias, where)

    def rounded(self, weight: Tensor, site: Site) -> Tensor:
        grouped = weight.reshape(math.gcd(self.options.groups, len(weight)), -1)
        bits = int(self.bits[self._blocks.index(_block(site))])
        return affine(grouped, *grouped.detach().aminmax(dim=1, keepdim=True), bits).view(weight.shape)

    def report(self, model: Model, findings: Findings) -> None:
        findings.figures["q-bert"] = {"bits": self.bits.tolist(), "sensitivity": self.sensitivity.tolist()}


def _block(site: Site) -> tuple[bool, int]:
    return site.stack == "main", site.layer
