"""A block's feed-forward network as one module, however its family spreads it over several."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

from torch import Tensor, nn

from gluetune.backbones.dropout import dropout
from gluetune.backbones.matmul import linear, replace_matmul

LAYERS = ("ffn_in", "ffn_gate", "ffn_out")

#: `run_layer(kind, x)` is called in place of the network's linear layer of that kind.
LayerRunner = Callable[[str, Tensor], Tensor]


class FeedForward(nn.Module):
    """Runs a feed-forward network from the input of its first linear layer to the output of its last.

    The dropout, residual and norm that follow stay with the Hugging Face block. The layers are that model's
    modules, so this shares their weights until it is copied.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], activation: nn.Module, hidden_dropout: float, *, halves: bool
    ) -> None:
        """Wrap `layers`, which are keyed by site kind. With `halves`, half of `ffn_in` gates the other."""
        super().__init__()
        self.layers = nn.ModuleDict(layers)
        self.activation = activation
        self.hidden_dropout = hidden_dropout
        self.halves = halves

    def forward(self, x: Tensor, run_layer: LayerRunner | None = None, early_dropout: float = 0.0) -> Tensor:
        """Return the network's output, `[n, width]`.

        Args:
            x: `[n, width]`.
            run_layer: Runs each linear layer. By default they run without their edits.
            early_dropout: The probability of an extra dropout before the activation.
        """
        run_layer = run_layer or self.layer
        hidden, gated = run_layer("ffn_in", x), None
        if self.halves:
            hidden, gated = hidden.chunk(2, -1)
        elif "ffn_gate" in self.layers:
            hidden, gated = run_layer("ffn_gate", x), hidden
        hidden = self.activation(self._drop(hidden, early_dropout))
        if gated is not None:
            hidden = hidden * gated
        return run_layer("ffn_out", self._drop(hidden, self.hidden_dropout))

    def layer(self, kind: str, x: Tensor) -> Tensor:
        """Run the linear layer of that `kind` on `x`, bypassing its edits."""
        return linear(self.layers[kind], x)

    def copied(self) -> Self:
        """Return a deep copy that has separate weights, and multiplies by them without any kernel."""
        kernels = [vars(layer).get("forward") for layer in self.layers.values()]
        duplicate = copy.deepcopy(self, dict.fromkeys(map(id, kernels)))
        for layer in duplicate.layers.values():
            replace_matmul(layer, None)
        return duplicate

    def _drop(self, x: Tensor, probability: float) -> Tensor:
        # This module is not registered in the model, so only its layers know the training mode.
        return dropout(x, probability) if probability and self.layers["ffn_out"].training else x
