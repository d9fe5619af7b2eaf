"""An example plug-in that adds a mixture-of-experts router: the Switch Transformer's.

gluetune train example/tickets --plugin examples/switch_router.py --method switch
"""

from pydantic import PositiveInt
from torch import Tensor, nn

from gluetune.extend import Router, Routing, TopKOptions, Totals, register, router_spec, top_k


class SwitchOptions(TopKOptions):
    active: PositiveInt = 1


class Switch(Router):
    """The Switch Transformer's router (Fedus et al. 2022): a linear gate, and a load-balancing loss."""

    def __init__(self, options: SwitchOptions, width: int) -> None:
        super().__init__(options, width)
        self.gate = nn.Linear(width, options.experts, bias=False)

    def forward(self, x: Tensor) -> Routing:
        """Return the expert weights for `x`, `[tokens, width]`, and the sums that `loss` needs."""
        logits = self.gate(x)
        return Routing(top_k(logits, self.options.active), {"probability": logits.softmax(-1).sum(0)})

    def loss(self, totals: Totals) -> Tensor:
        """Return the load-balancing loss, from statistics that are summed over the batch."""
        return self.options.experts * (totals["load"] * totals["probability"]).sum() / totals["tokens"] ** 2


register(router_spec("switch", Switch, options=SwitchOptions, keeps_state=False))
