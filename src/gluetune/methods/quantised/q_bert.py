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
from gluetune.methods.quantised.fake_quant import AffineQuantiser, affine
from gluetune.progress import progress
from gluetune.recipes.stages import Stage, StageRunner, Start
from gluetune.runs.record import Record

_BATCH, _MOST_BATCHES, _MOST_ITERATIONS, _TOLERANCE = 16, 10, 10, 0.05


def fine_tuned(options: QBertOptions, runner: StageRunner) -> Start:
    """Return the fully fine-tuned run that Q-BERT starts from: the one in `--source`, or else a new one."""
    given = runner.given
    if len(given) > 1 or not all(each.run and _is_compatible(each.run.read(), runner) for each in given):
        raise UsageError(
            "bad_source",
            "q-bert starts from one run of --method full, with this run's readout and its classes in the "
            "same order. Give that, or drop --source.",
        )
    return Start(runner.train(given or [Stage("full", runner.targets)]), [source.name for source in given])


def _is_compatible(source: Record, runner: StageRunner) -> bool:
    """Return whether `source` is a run of `full` with this run's readout and labels, so its weights fit."""
    pieces = source.recipe["pieces"]
    ours, theirs = (
        [(task.kind, task.classes, task.bounds) for task in tasks]
        for tasks in (runner.tasks, [learned.task for learned in source.learned])
    )
    same_readout = pieces["readout"] == runner.recipe.pieces["readout"]
    return list(pieces.get("part", ())) == ["full"] and same_readout and ours == theirs


def top_eigenvalue(loss: Callable[[], Tensor], weights: Sequence[Tensor]) -> float:
    """Return the dominant eigenvalue of the Hessian of `loss` in `weights`, by power iteration."""
    gradients = torch.autograd.grad(loss(), weights, create_graph=True)
    direction: Sequence[Tensor] = [torch.randn(weight.shape).to(weight) for weight in weights]
    value = math.inf
    for _ in range(_MOST_ITERATIONS):
        if not (norm := torch.nn.utils.get_total_norm(direction)):
            return 0.0
        unit = [tensor / norm for tensor in direction]
        direction = torch.autograd.grad(gradients, weights, unit, retain_graph=True, materialize_grads=True)
        before, value = value, sum((v * hv).sum().item() for v, hv in zip(unit, direction, strict=True))
        if abs(value - before) <= _TOLERANCE * abs(value):
            break
    return value


class QBert(AffineQuantiser):
    """Mixed-precision quantisation, which gives more bits to the blocks in which the loss curves most.

    A block's sensitivity is `|mean λ| + std λ` over batches, where λ is the top eigenvalue of its Hessian.
    The embeddings are not quantised.
    """

    options: QBertOptions
    #: The bits per weight in each block. They are zero, which turns quantisation off, until `prepare` ends.
    bits: Tensor
    sensitivity: Tensor

    def attach(self, model: Model) -> None:
        super().attach(model)
        self._blocks = list(dict.fromkeys(map(_block, self.sites)))
        self.register_buffer("bits", torch.zeros(len(self._blocks), dtype=torch.int64))
        self.register_buffer("sensitivity", torch.zeros(len(self._blocks)))

    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Load the fine-tuned weights, measure each block's sensitivity, and assign the bits."""
        for source in lesson.sources:
            live = model.tensors()
            saved = load_file(source.weights).items()
            # Buffers, which hold the source's calibration and any demonstrations, are not copied.
            model.restore({name: value for name, value in saved if isinstance(live[name], nn.Parameter)})
            self.sensitivity.copy_(self._measure(model, lesson))
            ranks = self.sensitivity.argsort(stable=True).argsort()
            fewer, more = sorted(self.options.bits)
            self.bits.copy_(torch.where(ranks < len(ranks) // 2, fewer, more))

    def _measure(self, model: Model, lesson: Lesson) -> Tensor:
        """Return the sensitivity of each block, `[blocks]`."""
        weights: dict[tuple[bool, int], dict[object, Tensor]] = defaultdict(dict)
        for site, projection in self.sites.items():
            weights[_block(site)][projection.module] = projection.module.weight
        batches, values = self._sample(model, lesson), []
        # The fused attention has no second derivative.
        with progress("Measuring", len(batches)) as show, sdpa_kernel(SDPBackend.MATH):
            for batch in batches:

                def loss(batch: Batch = batch) -> Tensor:
                    return model.for_task(batch.task).readout.loss(model(batch)).mean()

                values.append([top_eigenvalue(loss, list(weights[block].values())) for block in self._blocks])
                show(len(values), "")
        table = torch.tensor(values)
        return table.mean(0).abs() + table.std(0, correction=0)

    def _sample(self, model: Model, lesson: Lesson) -> list[Batch]:
        """Return the random batches of the first task's rows on which sensitivity is measured."""
        rows = [row for row in lesson.rows.examples if row.task == lesson.rows.examples[0].task]
        count = min(math.ceil(self.options.sample * len(rows)), _BATCH * _MOST_BATCHES)
        encoded = model.readout.encode(random.Random(lesson.data_seed).sample(rows, count))
        return [model.batch(encoded[at : at + _BATCH], labelled=True) for at in range(0, count, _BATCH)]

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
    """Return a key for the block that holds `site`. A decoder's cross-attention is in its decoder block."""
    return site.stack == "main", site.layer
