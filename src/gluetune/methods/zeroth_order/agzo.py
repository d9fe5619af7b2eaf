"""AGZO (Lin et al. 2026)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, get_args

import torch
from torch import Tensor

from gluetune.backbones.matmul import product
from gluetune.core import distributed
from gluetune.core.batch import Batch
from gluetune.core.forward import Clock, Edit, Layer, Site
from gluetune.core.interfaces import Loss
from gluetune.core.substitution import Substitute
from gluetune.methods.peft.site_names import LinearSite
from gluetune.methods.zeroth_order import AgzoOptions
from gluetune.methods.zeroth_order.base import ForwardOnly
from gluetune.methods.zeroth_order.directions import Direction, LowRank, Share
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss


class Agzo(ForwardOnly):
    """Probes each linear layer along `Δ = R Aᵀ`, where A spans its strongest inputs and `R ~ N(0, I)`.

    The pass that measures L₀ finds each A by power iteration. Every other tensor takes dense noise, and so
    does a matrix that is also read in another way. Then `g = (L₊ − L₀) / ε` and `θ ← θ − η g Δ`.

    Padding is left out of the inputs. If they arrive in pieces (micro-batches, padded blocks, processes),
    each piece is reduced to its own strongest directions, and A to the strongest among those.
    """

    options: AgzoOptions

    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        return self._look(probe, step)[1]

    def advance(self, probe: ProbedLoss, clock: Clock) -> float:
        centre, direction = self._look(probe, clock.step)
        if self.options.difference == "central":
            slope, _ = self.central_slope(probe, direction)
        else:
            slope = self.noted((probe(direction, self.options.scale) - centre) / self.options.scale)
        self.descend(direction, slope)
        return centre

    def measure_rate(self, loss: Loss, batches: Sequence[Batch]) -> float:
        """A direction needs only a pass. These rows may have no loss, as when setfit's are not paired."""
        return super().measure_rate(self._pass_alone, batches)

    def _pass_alone(self, batch: Batch, **given: Any) -> Tensor:
        return self.model.facing(batch.task)(batch, **given).scores.new_zeros(len(batch))

    def _look(self, probe: ProbedLoss, step: int) -> tuple[float, Direction]:
        """L₀, and the direction that its inputs give."""
        seen = {
            name: _Watched(own, partial(self.strongest, step=step, name=name))
            for name, own in self.moving.items()
            if own.ndim == 2
        }
        centre = probe.through(lambda name, own: seen.get(name, own), self._real_tokens_only)
        uses = torch.tensor([[bool(own.pieces), own.transposed, own.read_otherwise] for own in seen.values()])
        guided = {
            name: self._guided(name, step, own.pieces, bool(transposed))
            for (name, own), (linear, transposed, otherwise) in zip(
                seen.items(), distributed.all_reduce(uses.int()).tolist(), strict=True
            )
            if linear and not otherwise
        }
        return centre, {
            name: guided.get(name) or self.noise(own, step, name) for name, own in self.moving.items()
        }

    def strongest(self, inputs: Tensor, step: int, name: str) -> Tensor:
        """[r, width]: Aᵀ for `inputs` of [tokens, width], each row scaled by their strength along it."""
        mixing = self.source(inputs.new_empty(self.options.rank, len(inputs)), step, name, "sketch")()
        sketch = mixing @ inputs
        for _ in range(self.options.iterations):
            sketch = _orthonormal(sketch) @ inputs.T @ inputs
        basis = _orthonormal(sketch)
        return basis * (basis @ inputs.T).norm(dim=1, keepdim=True)

    def _guided(self, name: str, step: int, pieces: Sequence[Tensor], transposed: bool) -> Share:
        weight = self.parameters[name]
        outputs, width = weight.T.shape if transposed else weight.shape
        basis = _orthonormal(self._pooled(pieces, weight.new_zeros(min(self.options.rank, width), width))).T
        noise = self.source(weight.new_empty(outputs, basis.shape[1]), step, name)()
        return LowRank(basis, noise) if transposed else LowRank(noise, basis)

    def _pooled(self, pieces: Sequence[Tensor], nothing: Tensor) -> Tensor:
        def reduced(rows: Tensor) -> Tensor:
            if len(rows) == len(nothing):
                return rows
            _, strengths, basis = torch.linalg.svd(rows, full_matrices=False)
            return (strengths[:, None] * basis)[: len(nothing)]

        own = reduced(torch.cat([*pieces] or [nothing]))
        slots = [own if rank == distributed.rank() else nothing for rank in range(distributed.world_size())]
        return reduced(distributed.all_reduce(torch.cat(slots)))

    @cached_property
    def _real_tokens_only(self) -> dict[Site, Edit]:
        """A layer that is edited is shown no padding, even if the edit does nothing."""
        sites = [site for kind in get_args(LinearSite) for site in self.model.backbone.sites(kind)]
        return dict.fromkeys(sites, lambda inner, x, _: inner(x))


@dataclass
class _Watched(Substitute):
    """A matrix as it is, which notes how a pass uses it. Its inputs are reduced at once, and never kept."""

    weight: Tensor
    reduce: Layer
    pieces: list[Tensor] = field(default_factory=list)
    transposed: bool = False
    read_otherwise: bool = False

    def whole(self) -> Tensor:
        self.read_otherwise = True
        return self.weight

    def rows(self, ids: Tensor) -> Tensor:
        return self.whole()[ids]

    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        self.transposed = transposed
        if x.numel():
            self.pieces.append(self.reduce(x.reshape(-1, x.shape[-1])))
        return product(x, self.weight.T if transposed else self.weight, bias)


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T
