"""A block's feed-forward network as one module, however its family spreads it over several."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

from torch import Tensor, nn

from gluetune.backbones.dropout import dropout
from gluetune.backbones.matmul import linear

LAYERS = ("ffn_in", "ffn_gate", "ffn_out")

#: `through(kind, x)` stands in for the network's linear layer of that kind.
Through = Callable[[str, Tensor], Tensor]


class FeedForward(nn.Module):
    """From the input of the first linear layer to the output of the last.

    The dropout, the residual and the norm that follow are the stock block's. The layers are the stock
    model's own modules, so this is a view of it until it is copied.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], activation: nn.Module, hidden_dropout: float, *, halves: bool
    ) -> None:
        """With `halves`, the first half of `ffn_in`'s outputs gates the second."""
        super().__init__()
        self.layers = nn.ModuleDict(layers)
        self.activation = activation
        self.hidden_dropout = hidden_dropout
        self.halves = halves

    def forward(self, x: Tensor, through: Through | None = None, early_dropout: float = 0.0) -> Tensor:
        """`early_dropout` comes before the activation, where no stock model has any."""
        through = through or self.layer
        hidden, gated = through("ffn_in", x), None
        if self.halves:
            hidden, gated = hidden.chunk(2, -1)
        elif "ffn_gate" in self.layers:
            hidden, gated = through("ffn_gate", x), hidden
        hidden = self.activation(self._drop(hidden, early_dropout))
        return through(
            "ffn_out", self._drop(hidden if gated is None else hidden * gated, self.hidden_dropout)
        )

    def layer(self, kind: str, x: Tensor) -> Tensor:
        """One linear layer, without its edits."""
        layer = self.layers[kind]
        return linear(layer, x) if type(layer) is nn.Linear else type(layer).forward(layer, x)

    def copied(self) -> Self:
        """With weights of its own, and no tie to the backbone."""
        edited = [layer.forward for layer in self.layers.values()]
        twin = copy.deepcopy(self, dict.fromkeys(map(id, edited)))
        for layer in twin.layers.values():
            vars(layer).pop("forward", None)
        return twin

    def _drop(self, x: Tensor, probability: float) -> Tensor:
        # A view is not among the model's modules, so only its layers are told the mode.
        return dropout(x, probability) if probability and self.layers["ffn_out"].training else x
