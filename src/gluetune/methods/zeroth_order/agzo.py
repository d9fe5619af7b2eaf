"""AGZO, activation-guided zeroth-order optimisation (Lin et al. 2026)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, get_args

import torch
from torch import Tensor

from gluetune.backbones.compact import rows_of
from gluetune.backbones.matmul import fast_linear
from gluetune.core import distributed
from gluetune.core.batch import Batch
from gluetune.core.forward import Clock, Edit, Layer, Site
from gluetune.core.interfaces import Loss
from gluetune.core.substitution import Substitute
from gluetune.methods.peft.site_names import LinearSite
from gluetune.methods.zeroth_order import AgzoOptions
from gluetune.methods.zeroth_order.base import ZerothOrderStep
from gluetune.methods.zeroth_order.directions import Direction, LowRank, Perturbation
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Agzo(ZerothOrderStep):
    """Perturbs each linear layer along `Δ = R Aᵀ`, where A spans its strongest inputs and `R ~ N(0, I)`.

    The pass that measures L₀ finds each A by power iteration. Every other tensor takes dense noise, and so
    does a matrix that is also read in another way. Then `g = (L₊ − L₀) / ε` and `θ ← θ − η g Δ`.

    Padding is left out of the inputs. If they arrive in several calls (micro-batches, padded blocks or
    ranks), each call is reduced to its strongest directions, and A to the strongest among those.
    """

    options: AgzoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return self._unperturbed_pass(probe, step)[1]

    def update(self, probe: ProbedLoss, clock: Clock) -> float:
        centre, direction = self._unperturbed_pass(probe, clock.step)
        if self.options.difference == "central":
            slope, _ = self.central_slope(probe, direction)
        else:
            slope = self.count_tie((probe(direction, self.options.scale) - centre) / self.options.scale)
        self.descend(direction, slope)
        return centre

    def measure_rate(self, loss: Loss, batches: Sequence[Batch]) -> float:
        """Measure the default rate without computing a loss, which SetFit's unpaired rows would lack."""
        return super().measure_rate(self._zero_loss, batches)

    def _zero_loss(self, batch: Batch, **kwargs: Any) -> Tensor:
        return self.model.for_task(batch.task)(batch, **kwargs).scores.new_zeros(len(batch))

    def _unperturbed_pass(self, probe: ProbedLoss, step: int) -> tuple[float, Direction]:
        """Run the pass at θ, and return its loss L₀ and the direction that the layers' inputs give."""
        recorders = {
            name: _InputRecorder(weight, partial(self.top_directions, step=step, name=name))
            for name, weight in self.active.items()
            if weight.ndim == 2
        }
        centre = probe.evaluate(lambda name, weight: recorders.get(name, weight), self._real_tokens_only)
        uses = [[bool(use.sketches), use.transposed, use.read_otherwise] for use in recorders.values()]
        totals = distributed.all_reduce(torch.tensor(uses).int()).tolist()
        guided = {
            name: self._guided(name, step, recorders[name].sketches, bool(transposed))
            for name, (linear, transposed, otherwise) in zip(recorders, totals, strict=True)
            if linear and not otherwise
        }
        weights = self.active.items()
        return centre, {name: guided.get(name) or self.noise(weight, step, name) for name, weight in weights}

    def top_directions(self, inputs: Tensor, step: int, name: str) -> Tensor:
        """Return the top singular vectors of `inputs`, `[tokens, width]`, by power iteration.

        Returns:
            Aᵀ, `[rank, width]`, with each row scaled by the size of the inputs along it.
        """
        mixing = self.noise_source(inputs.new_empty(self.options.rank, len(inputs)), step, name, "sketch")()
        sketch = mixing @ inputs
        for _ in range(self.options.iterations):
            sketch = _orthonormal(sketch) @ inputs.T @ inputs
        basis = _orthonormal(sketch)
        return basis * (basis @ inputs.T).norm(dim=1, keepdim=True)

    def _guided(self, name: str, step: int, sketches: Sequence[Tensor], transposed: bool) -> Perturbation:
        """Return a weight's perturbation `R Aᵀ`, given the sketches of its inputs."""
        weight = self.parameters[name]
        outputs, width = weight.T.shape if transposed else weight.shape
        basis = _orthonormal(self._pooled(sketches, weight.new_zeros(min(self.options.rank, width), width))).T
        noise = self.noise_source(weight.new_empty(outputs, basis.shape[1]), step, name)()
        return LowRank(basis, noise) if transposed else LowRank(noise, basis)

    def _pooled(self, sketches: Sequence[Tensor], zeros: Tensor) -> Tensor:
        """Reduce the sketches of all calls and ranks to one, shaped like `zeros`, by a truncated SVD."""

        def reduced(rows: Tensor) -> Tensor:
            if len(rows) == len(zeros):
                return rows
            _, singular_values, basis = torch.linalg.svd(rows, full_matrices=False)
            return (singular_values[:, None] * basis)[: len(zeros)]

        local = reduced(torch.cat([*sketches] or [zeros]))
        by_rank = [local if rank == distributed.rank() else zeros for rank in range(distributed.world_size())]
        return reduced(distributed.all_reduce(torch.cat(by_rank)))

    @cached_property
    def _real_tokens_only(self) -> dict[Site, Edit]:
        """An identity edit for each linear layer, because an edited layer is given no padding."""
        sites = [site for kind in get_args(LinearSite) for site in self.model.backbone.sites(kind)]
        return dict.fromkeys(sites, lambda inner, x, _: inner(x))


@dataclass
class _InputRecorder(Substitute):
    """Stands in for a weight matrix, and keeps a small sketch of each input that it is multiplied with."""

    weight: Tensor
    reduce: Layer
    sketches: list[Tensor] = field(default_factory=list)
    transposed: bool = False
    read_otherwise: bool = False

    def materialize(self) -> Tensor:
        self.read_otherwise = True
        return self.weight

    def rows(self, ids: Tensor) -> Tensor:
        return rows_of(self.materialize(), ids)

    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        self.transposed = transposed
        if x.numel():
            self.sketches.append(self.reduce(x.reshape(-1, x.shape[-1])))
        return fast_linear(x, self.weight.T if transposed else self.weight, bias)


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T
