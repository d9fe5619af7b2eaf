"""Routing vectors in sequences (Heinsen 2022)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, logsigmoid

from gluetune.methods.routing.head import RoutingHead, credit


def _normal(*shape: int, fan_in: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape) / fan_in**0.5)


class VectorRouting(nn.Module):
    """`y_j = Σ_i φ_ij·((x_i / √n ⊙ F_j)·W + B_j)`, with routes from how well `y_j` predicts `x_i`.

    With a fixed number of `inputs`, each has parameters of its own. Without, they share them.
    """

    def __init__(
        self, inputs: int | None, outputs: int, width: int, output_width: int, iterations: int = 2
    ) -> None:
        super().__init__()
        each, self.iterations = inputs or 1, iterations
        self.activation = _normal(each, width, fan_in=width / 4)
        self.activation_bias = nn.Parameter(torch.zeros(each))
        self.f, self.w = _normal(outputs, width), _normal(width, output_width, fan_in=width)
        self.b = nn.Parameter(torch.zeros(outputs, output_width))
        self.g, self.g_scale = _normal(output_width, width, fan_in=output_width), _normal(outputs, width)
        self.g_bias = nn.Parameter(torch.zeros(outputs, width))
        self.s, self.c = _normal(each, outputs, fan_in=width), nn.Parameter(torch.zeros(each, outputs))
        self.table = _normal(inputs, 2 * outputs) if inputs else None
        self.betas = None if inputs else nn.Linear(width, 2 * outputs)

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        """`[rows, inputs, width]` to `[rows, outputs, output width]`."""
        present = x.new_ones(x.shape[:2]) if present is None else present
        shrink = present.sum(1).rsqrt()[:, None]
        active = ((x * self.activation).sum(-1) * shrink + self.activation_bias).sigmoid() * present
        use, ignore = (self.betas(x) if self.betas else self.table).chunk(2, -1)  # type: ignore[union-attr]
        routes = x.new_tensor(1 / len(self.f))
        for left in reversed(range(self.iterations)):
            _, phi = credit(active, routes, use, ignore)
            y = (phi.mT @ x * shrink[..., None] * self.f) @ self.w + phi.sum(1)[..., None] * self.b
            y = layer_norm(y, y.shape[-1:]) if y.shape[-1] > 1 else y
            if left:
                predicted = (y @ self.g) * self.g_scale + self.g_bias
                routes = logsigmoid(self.s * (x @ predicted.mT) + self.c).softmax(-1)
        return y


class VectorHead(RoutingHead):
    def attach(self, backbone: Any) -> None:
        width, hidden = self.width, self.options.capsules
        self.scale = nn.Parameter(torch.ones(self.depths, width))
        self.shift = nn.Parameter(torch.zeros(self.depths, width))
        self.gather = VectorRouting(None, hidden, width, width)
        self.rest = nn.Sequential(
            VectorRouting(hidden, hidden, width, width), VectorRouting(hidden, self.answers, width, 1)
        )

    def route(self, states: Tensor, present: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, layer_norm(states, states.shape[-1:]), self.scale).flatten(1, 2)
        return self.rest(self.gather(x, present.repeat_interleave(self.depths, 1)))[..., 0]
