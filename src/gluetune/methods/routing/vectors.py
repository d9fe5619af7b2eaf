"""The vector routing head of "An Algorithm for Routing Vectors in Sequences" (Heinsen 2022).

Of n input vectors, x_i votes `V_ij = (x_i / √n ⊙ F_j)·W + B_j`, and output j is `y_j = Σ_i φ_ij·V_ij`. Each
output then predicts an input, x̂_j, and the next iteration routes each input to the outputs that predict it
best:

    R_ij = softmax_j ln σ(s_ij·(x_i·x̂_j) + c_ij)

`head.py` defines φ.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, logsigmoid

from gluetune.methods.routing.head import RoutingHead, credit


def _normal(*shape: int, fan_in: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape) / fan_in**0.5)


class VectorRouting(nn.Module):
    """One layer that routes a sequence of vectors to `outputs` vectors.

    If the number of `inputs` is fixed, each input has its own parameters. If it is None, they share them, and
    the βs are a linear function of the input.
    """

    def __init__(
        self, inputs: int | None, outputs: int, width: int, output_width: int, iterations: int = 2
    ) -> None:
        super().__init__()
        num_inputs, self.iterations = inputs or 1, iterations
        self.activation = _normal(num_inputs, width, fan_in=width / 4)
        self.activation_bias = nn.Parameter(torch.zeros(num_inputs))
        self.f, self.w = _normal(outputs, width), _normal(width, output_width, fan_in=width)
        self.b = nn.Parameter(torch.zeros(outputs, output_width))
        self.g, self.g_scale = _normal(output_width, width, fan_in=output_width), _normal(outputs, width)
        self.g_bias = nn.Parameter(torch.zeros(outputs, width))
        self.s = _normal(num_inputs, outputs, fan_in=width)
        self.c = nn.Parameter(torch.zeros(num_inputs, outputs))
        self.table = _normal(inputs, 2 * outputs) if inputs else None
        self.betas = None if inputs else nn.Linear(width, 2 * outputs)

    def forward(self, x: Tensor, presence: Tensor | None = None) -> Tensor:
        """Route `x`, `[examples, inputs, width]`, to `[examples, outputs, output_width]`.

        `presence`, `[examples, inputs]`, is 0 for padding. Without it, every input counts.
        """
        presence = x.new_ones(x.shape[:2]) if presence is None else presence
        scale = presence.sum(1).rsqrt()[:, None]
        active = ((x * self.activation).sum(-1) * scale + self.activation_bias).sigmoid() * presence
        use, ignore = (self.betas(x) if self.betas else self.table).chunk(2, -1)  # type: ignore[union-attr]
        routes = x.new_tensor(1 / len(self.f))
        for remaining in reversed(range(self.iterations)):
            _, phi = credit(active, routes, use, ignore)
            y = (phi.mT @ x * scale[..., None] * self.f) @ self.w + phi.sum(1)[..., None] * self.b
            y = layer_norm(y, y.shape[-1:]) if y.shape[-1] > 1 else y
            if remaining:
                predicted = (y @ self.g) * self.g_scale + self.g_bias
                routes = logsigmoid(self.s * (x @ predicted.mT) + self.c).softmax(-1)
        return y


class VectorHead(RoutingHead):
    """Normalises every state by depth, and routes through two hidden layers to one score per class."""

    def attach(self, backbone: Any) -> None:
        width, hidden = self.width, self.options.capsules
        self.scale = nn.Parameter(torch.ones(self.depths, width))
        self.shift = nn.Parameter(torch.zeros(self.depths, width))
        self.gather = VectorRouting(None, hidden, width, width)
        self.rest = nn.Sequential(
            VectorRouting(hidden, hidden, width, width), VectorRouting(hidden, self.num_outputs, width, 1)
        )

    def route(self, states: Tensor, presence: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, layer_norm(states, states.shape[-1:]), self.scale).flatten(1, 2)
        return self.rest(self.gather(x, presence.repeat_interleave(self.depths, 1)))[..., 0]
