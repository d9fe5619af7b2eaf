"""One feed-forward block as a router and its experts."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from gluetune.core import distributed
from gluetune.core.forward import Clock, Layer, Pass, Where, widened
from gluetune.core.interfaces import Projection
from gluetune.methods.experts.router import Changes, Router, Routing, Totals
from gluetune.runs.record import Json


class ExpertLayer(nn.Module):
    """The edit `y = Σ_e w_e E_e(x)`, in which each expert computes its own tokens and no others."""

    def __init__(self, router: Router, experts: Iterable[nn.Module], dense_out: Projection) -> None:
        """`dense_out` is the last layer of the network that the experts replace."""
        super().__init__()
        self.router = router
        self.experts = nn.ModuleList(experts)
        self._dense_out = dense_out
        self._in_step: Totals | None = None

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        weights, totals = self._route(x, training=where.run.dropout is not None)
        for name, total in totals.items():
            where.note((self, name), total)
        if where.commit:
            so_far = self._in_step or {}
            self._in_step = {name: total.detach() + so_far.get(name, 0) for name, total in totals.items()}
        y = self._mix(x, weights, totals["load"].tolist(), where)
        options = self.router.options
        if options.divide_bias and (bias := self._dense_out.module.bias) is not None:
            y = y - weights.sum(-1, keepdim=True) * (1 - 1 / options.most_active) * bias
        return y

    def totals(self, runs: Sequence[Pass]) -> Totals:
        """Over all the calls in `runs`. Empty if they never came here, as when a decoder is not used."""
        totals: dict[str, Tensor] = {}
        for key, notes in (item for run in runs for item in run.notes.items()):
            match key:
                case (ExpertLayer() as layer, str() as name) if layer is self:
                    totals[name] = torch.stack(notes).sum(0) + totals.get(name, 0)
        return totals

    @torch.no_grad()
    def after(self, clock: Clock, forget: Callable[[nn.Parameter], None]) -> Json:
        """Tell the router of the whole step, and return the step's entry in the log.

        Processes meet here and not in a pass, because each makes its own number of passes, perhaps none.
        """
        own, self._in_step = self._in_step, None
        if own is None:
            weight = self._dense_out.weight
            own = self._route(weight.new_zeros(0, len(weight)), training=True).totals
        totals = {name: distributed.all_reduce(own[name]) for name in sorted(own)}
        changes = self.router.after(totals, clock, forget) or Changes()
        for slot in changes.added:
            for parameter in self.experts[slot].parameters():
                forget(parameter)
        entry = {"tokens": int(totals["tokens"]), "load": totals["load"].tolist()}
        return entry | {name: list(slots) for name, slots in changes._asdict().items() if slots}

    def _route(self, x: Tensor, *, training: bool) -> Routing:
        if self.training != training:  # A pass that is recomputed may follow one in the other mode.
            self.train(training)
        with torch.autocast(x.device.type, enabled=False):
            weights, own = self.router(widened(x))
        load = (weights != 0).sum(0)
        return Routing(
            weights, {**own, "tokens": load.new_tensor(len(x)), "load": load, "weight": weights.sum(0)}
        )

    def _mix(self, x: Tensor, weights: Tensor, load: Sequence[int], where: Where) -> Tensor:
        slots, tokens = weights.T.nonzero(as_tuple=True)
        groups = zip(self.experts, x.index_select(0, tokens).split(list(load)), strict=True)
        outputs = [expert(rows, where) for expert, rows in groups if len(rows)]
        y = weights.new_zeros(x.shape)
        return y.index_add_(0, tokens, torch.cat(outputs) * weights[tokens, slots, None]) if outputs else y
