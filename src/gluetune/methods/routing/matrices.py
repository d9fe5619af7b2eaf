"""Routing capsules in all domains (Heinsen 2019)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from gluetune.methods.routing.head import RoutingHead, credit

_EMBEDDED, _CAPSULE, _TINY = 64, 2, 1e-5


class MatrixRouting(nn.Module):
    """Votes `V_ij = μ_i·W_ij + B_ij` are fitted by a Gaussian per output, whose activation is `Σ_i φ_ij`.

    With a fixed number of `inputs`, each has parameters of its own. Without, they share them.
    """

    def __init__(
        self, inputs: int | None, outputs: int, width: int, output_width: int, iterations: int = 3
    ) -> None:
        super().__init__()
        each, self.iterations = inputs or 1, iterations
        self.w = nn.Parameter(torch.randn(each, width, outputs, output_width) / width)
        self.b = nn.Parameter(torch.zeros(each, outputs, output_width))
        self.use, self.ignore = (nn.Parameter(torch.zeros(each, outputs)) for _ in range(2))

    def forward(self, active: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """From σ(a) and μ of the inputs, to a and μ of the outputs."""
        votes = torch.einsum("rid,idoh->rioh", x, self.w) + self.b
        routes = x.new_full(votes.shape[:3], 1 / votes.shape[2])
        for left in reversed(range(self.iterations)):
            used, phi = credit(active, routes, self.use, self.ignore)
            activations, shares = phi.sum(1), (used / (used.sum(1, keepdim=True) + _TINY))[..., None]
            mean = (shares * votes).sum(1, keepdim=True)
            if left:
                squares = (votes - mean).square()
                variance = (shares * squares).sum(1, keepdim=True) + _TINY
                likelihood = -(squares / variance + variance.log()).sum(-1) / 2
                routes = (logsigmoid(activations)[:, None] + likelihood).softmax(-1)
        return activations, mean[:, 0]


class MatrixHead(RoutingHead):
    def attach(self, backbone: Any) -> None:
        self.depth = nn.Parameter(torch.zeros(self.depths, self.width))
        self.embed = nn.Sequential(nn.Linear(self.width, _EMBEDDED), nn.SiLU(), nn.LayerNorm(_EMBEDDED))
        self.hidden = MatrixRouting(None, self.options.capsules, _EMBEDDED, _CAPSULE)
        self.last = MatrixRouting(self.options.capsules, self.answers, _CAPSULE, _CAPSULE)

    def route(self, states: Tensor, present: Tensor) -> Tensor:
        x = self.embed(states + self.depth).flatten(1, 2)
        activations, capsules = self.hidden(present.repeat_interleave(self.depths, 1), x)
        return self.last(activations.sigmoid(), capsules)[0]
