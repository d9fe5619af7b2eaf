"""The matrix routing head of "An Algorithm for Routing Capsules in All Domains" (Heinsen 2019).

Input capsule μ_i votes `V_ij = μ_i·W_ij + B_ij`. Output j has the activation `a_j = Σ_i φ_ij`, and fits a
Gaussian to its votes, weighted by U. As in EM, the next iteration routes each input by

    R_ij = softmax_j(ln σ(a_j) + ln N(V_ij; μ_j, σ²_j))

`head.py` defines U and φ.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from gluetune.methods.routing.head import RoutingHead, credit

_INPUT_WIDTH, _CAPSULE_WIDTH, _EPSILON = 64, 2, 1e-5


class MatrixRouting(nn.Module):
    """One layer that routes input capsules to `outputs` Gaussian capsules.

    If the number of `inputs` is fixed, each input has its own parameters. If it is None, they share them.
    """

    def __init__(
        self, inputs: int | None, outputs: int, width: int, output_width: int, iterations: int = 3
    ) -> None:
        super().__init__()
        num_inputs, self.iterations = inputs or 1, iterations
        self.w = nn.Parameter(torch.randn(num_inputs, width, outputs, output_width) / width)
        self.b = nn.Parameter(torch.zeros(num_inputs, outputs, output_width))
        self.use, self.ignore = (nn.Parameter(torch.zeros(num_inputs, outputs)) for _ in range(2))

    def forward(self, active: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Route the input capsules.

        Args:
            active: The inputs' activations after the sigmoid, `[examples, inputs]`.
            x: The input capsules, `[examples, inputs, width]`.

        Returns:
            The outputs' activations before the sigmoid, `[examples, outputs]`, and their capsules,
            `[examples, outputs, output_width]`.
        """
        votes = torch.einsum("rid,idoh->rioh", x, self.w) + self.b
        routes = x.new_full(votes.shape[:3], 1 / votes.shape[2])
        for remaining in reversed(range(self.iterations)):
            used, phi = credit(active, routes, self.use, self.ignore)
            activations, weights = phi.sum(1), (used / (used.sum(1, keepdim=True) + _EPSILON))[..., None]
            mean = (weights * votes).sum(1, keepdim=True)
            if remaining:
                squares = (votes - mean).square()
                variance = (weights * squares).sum(1, keepdim=True) + _EPSILON
                log_likelihood = -(squares / variance + variance.log()).sum(-1) / 2
                routes = (logsigmoid(activations)[:, None] + log_likelihood).softmax(-1)
        return activations, mean[:, 0]


class MatrixHead(RoutingHead):
    """Embeds every state with its depth, and routes through one hidden layer to a capsule per class."""

    def attach(self, backbone: Any) -> None:
        self.depth = nn.Parameter(torch.zeros(self.depths, self.width))
        self.embed = nn.Sequential(nn.Linear(self.width, _INPUT_WIDTH), nn.SiLU(), nn.LayerNorm(_INPUT_WIDTH))
        self.hidden = MatrixRouting(None, self.options.capsules, _INPUT_WIDTH, _CAPSULE_WIDTH)
        self.last = MatrixRouting(self.options.capsules, self.num_outputs, _CAPSULE_WIDTH, _CAPSULE_WIDTH)

    def route(self, states: Tensor, presence: Tensor) -> Tensor:
        x = self.embed(states + self.depth).flatten(1, 2)
        activations, capsules = self.hidden(presence.repeat_interleave(self.depths, 1), x)
        return self.last(activations.sigmoid(), capsules)[0]
