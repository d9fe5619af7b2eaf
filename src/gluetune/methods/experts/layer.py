"""A mixture-of-experts layer, and the two kinds of expert that it can hold."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gluetune.backbones.feed_forward import FeedForward
from gluetune.core import distributed
from gluetune.core.forward import Clock, Layer, Pass, Where, upcast
from gluetune.core.projection import Projection
from gluetune.methods.experts.router import Changes, Router, Routing, Totals
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.lora import LowRankUpdate
from gluetune.runs.record import Json


class FullExpert(nn.Module):
    """An expert that is a trainable copy of the block's feed-forward network."""

    def __init__(self, dense: FeedForward, dropout: float) -> None:
        super().__init__()
        self.network = dense.copied().requires_grad_(True)
        self.dropout = dropout

    def forward(self, x: Tensor, where: Where) -> Tensor:
        return self.network(x, early_dropout=self.dropout)

    def is_like(self, other: "FullExpert") -> bool:
        """Return whether the two experts have identical weights."""
        return all(map(torch.equal, self.parameters(), other.parameters()))


class LoraExpert(nn.Module):
    """An expert that adds LoRA updates to the block's frozen feed-forward network, which all experts use."""

    def __init__(self, dense: FeedForward, dropout: float, options: LoraOptions) -> None:
        super().__init__()
        self.updates = nn.ModuleDict(
            {kind: LowRankUpdate(Projection(layer), options) for kind, layer in dense.layers.items()}
        )
        self._layer, self._network = dense.layer, partial(dense, early_dropout=dropout)

    def forward(self, x: Tensor, where: Where) -> Tensor:
        return self._network(x, lambda kind, h: self.updates[kind](partial(self._layer, kind), h, where))


class ExpertLayer(nn.Module):
    """Replaces a feed-forward network with `y = Σ_e w_e E_e(x)`. Each expert computes only its tokens."""

    def __init__(self, router: Router, experts: Iterable[nn.Module], dense_out: Projection) -> None:
        """Combine a router and experts. `dense_out` is the last layer of the network that they replace."""
        super().__init__()
        self.router = router
        self.experts = nn.ModuleList(experts)
        self._dense_out = dense_out
        self._step_totals: Totals | None = None

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        weights, totals = self._route(x, training=where.run.dropout is not None)
        for name, total in totals.items():
            where.note((self, name), total)
        if where.commit:
            so_far = self._step_totals or {}
            self._step_totals = {key: total.detach() + so_far.get(key, 0) for key, total in totals.items()}
        y = self._mix(x, weights, totals["load"].tolist(), where)
        options = self.router.options
        if options.divide_bias and (bias := self._dense_out.module.bias) is not None:
            y = y - weights.sum(-1, keepdim=True) * (1 - 1 / options.most_active) * bias
        return y

    def totals(self, runs: Sequence[Pass]) -> Totals:
        """Return the router's totals summed over the passes `runs`, or `{}` if none reached this layer."""
        totals: dict[str, Tensor] = {}
        for key, notes in (item for run in runs for item in run.notes.items()):
            match key:
                case (ExpertLayer() as layer, str() as name) if layer is self:
                    totals[name] = torch.stack(notes).sum(0) + totals.get(name, 0)
        return totals

    @torch.no_grad()
    def after(self, clock: Clock, forget: Callable[[nn.Parameter], None]) -> Json:
        """Give the router the totals of the whole step, and return the layer's metrics for the log.

        The processes' totals are summed here and not in a pass, because each makes a different number of
        passes, perhaps none.
        """
        local, self._step_totals = self._step_totals, None
        if local is None:
            weight = self._dense_out.weight
            local = self._route(weight.new_zeros(0, len(weight)), training=True).totals
        totals = {name: distributed.all_reduce(local[name]) for name in sorted(local)}
        changes = self.router.after(totals, clock, forget) or Changes()
        for slot in changes.added:
            for parameter in self.experts[slot].parameters():
                forget(parameter)
        metrics = {"tokens": int(totals["tokens"]), "load": totals["load"].tolist()}
        return metrics | {name: list(slots) for name, slots in changes._asdict().items() if slots}

    def _route(self, x: Tensor, *, training: bool) -> Routing:
        """Run the router in fp32, and add the token count, load and weight to its totals."""
        if self.training != training:  # A pass that is recomputed may follow one in the other mode.
            self.train(training)
        with torch.autocast(x.device.type, enabled=False):
            weights, totals = self.router(upcast(x))
        load = (weights != 0).sum(0)
        counts = {"tokens": load.new_tensor(len(x)), "load": load, "weight": weights.sum(0)}
        return Routing(weights, {**totals, **counts})

    def _mix(self, x: Tensor, weights: Tensor, load: Sequence[int], where: Where) -> Tensor:
        """Run each expert on the tokens routed to it, and return their weighted sum, `[n, width]`."""
        slots, tokens = weights.T.nonzero(as_tuple=True)
        groups = zip(self.experts, x.index_select(0, tokens).split(list(load)), strict=True)
        outputs = [expert(rows, where) for expert, rows in groups if len(rows)]
        y = weights.new_zeros(x.shape)
        return y.index_add_(0, tokens, torch.cat(outputs) * weights[tokens, slots, None]) if outputs else y
