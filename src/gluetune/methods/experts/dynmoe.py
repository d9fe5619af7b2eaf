"""DynMoE (Guo et al. 2025), as its authors' code has it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gluetune.core.forward import Clock
from gluetune.methods.experts.options import DynMoeOptions
from gluetune.methods.experts.router import Changes, Router, Routing, Totals


class DynMoeRouter(Router):
    """Sends a token to every live expert whose `cos(x, a_e)` passes its threshold `G_e`, with equal weights.

    Over the third quarter of each epoch it records which experts fired. Those that never did are then
    removed, and one is added for the tokens that none took. Each slot has separate parameters, so that an
    added one starts with no optimiser state, where the authors' inherits it.
    """

    options: DynMoeOptions
    live: Tensor
    usage: Tensor
    unrouted: Tensor
    unrouted_sum: Tensor

    def __init__(self, options: DynMoeOptions, width: int) -> None:
        super().__init__(options, width)
        vectors = nn.init.orthogonal_(torch.empty(options.pool, width))
        self.vectors = nn.ParameterList(vector.clone() for vector in vectors)
        self.thresholds = nn.ParameterList(torch.zeros(()) for _ in vectors)
        self.register_buffer("live", torch.arange(options.pool) < options.experts)
        self.register_buffer("usage", torch.zeros(options.pool, dtype=torch.int64), persistent=False)
        self.register_buffer("unrouted", torch.tensor(0), persistent=False)
        self.register_buffer("unrouted_sum", torch.zeros(width), persistent=False)

    def forward(self, x: Tensor) -> Routing:
        cosines = normalize(x) @ normalize(torch.stack([*self.vectors])).T
        thresholds = torch.stack([*self.thresholds])
        fired = self.live & (cosines > thresholds)
        unrouted = ~fired.any(-1, keepdim=True)
        if not self.training:
            best = cosines.masked_fill(~self.live, -torch.inf).argmax(-1)
            fired = fired | (unrouted & nn.functional.one_hot(best, len(self.live)).bool())
        margins = cosines.sigmoid() - thresholds.sigmoid()
        gates = fired * (margins - margins.detach() + 1)  # Worth 1, with the margin's gradient.
        totals = {"unrouted": unrouted.sum(), "unrouted_sum": (x.detach() * unrouted).sum(0)}
        return Routing(gates / (gates.sum(-1, keepdim=True) + ~fired.any(-1, keepdim=True)), totals)

    def loss(self, totals: Totals) -> Tensor:
        """Return the paper's loss, which keeps the experts' vectors orthogonal and short."""
        vectors = torch.stack([*self.vectors])
        directions = normalize(vectors)
        overlaps = directions @ directions.T - torch.eye(len(vectors)).to(vectors)
        return (overlaps * self.live * self.live[:, None]).norm() + vectors.norm(dim=1).mean()

    def after(self, totals: Totals, clock: Clock, forget: Callable[[nn.Parameter], None]) -> Changes | None:
        epoch = min(clock.steps_per_epoch, clock.total)  # Or a short run would never adapt.
        step, first, last = clock.step % epoch, epoch // 2, 3 * epoch // 4
        records = {"load": self.usage, "unrouted": self.unrouted, "unrouted_sum": self.unrouted_sum}
        for name, record in records.items():
            if step == first:
                record.zero_()
            if first <= step <= last:
                record += totals[name]
        return self._adapt(forget) if step == last and (self.usage.any() or self.unrouted) else None

    def _adapt(self, forget: Callable[[nn.Parameter], None]) -> Changes:
        """Remove the unused experts, and add one that points at the mean of the unrouted tokens."""
        removed = _slots(self.live & (self.usage == 0))
        self.live[removed] = False
        added = _slots(~self.live)[:1] if self.unrouted else []
        for slot in added:
            self.live[slot] = True
            self.vectors[slot].copy_(normalize(self.unrouted_sum, dim=0))
            self.thresholds[slot].zero_()
            forget(self.vectors[slot])
            forget(self.thresholds[slot])
        return Changes(added, removed)

    def live_slots(self) -> list[int]:
        return _slots(self.live)


def _slots(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()
