"""A plug-in: gluetune train example/tickets --plugin examples/switch_router.py --method switch"""

from pydantic import PositiveInt
from torch import Tensor, nn

from gluetune.extend import Router, Routing, TopKOptions, Totals, register, router_spec, top_k


class SwitchOptions(TopKOptions):
    active: PositiveInt = 1


class Switch(Router):
    """The Switch Transformer's router (Fedus et al. 2022): a linear gate, and a loss that evens the load."""

    def __init__(self, options: SwitchOptions, width: int) -> None:
        super().__init__(options, width)
        self.gate = nn.Linear(width, options.experts, bias=False)

    def forward(self, x: Tensor) -> Routing:
        logits = self.gate(x)
        return Routing(top_k(logits, self.options.active), {"probability": logits.softmax(-1).sum(0)})

    def loss(self, totals: Totals) -> Tensor:
        return self.options.experts * (totals["load"] * totals["probability"]).sum() / totals["tokens"] ** 2


register(router_spec("switch", Switch, options=SwitchOptions, keeps_state=False))
