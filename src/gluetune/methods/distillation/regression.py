"""Fitting a linear layer by ridge regression, on more rows than memory need hold at once."""

import torch
from torch import Tensor, nn

#: The ridge penalty, as a fraction of the inputs' mean variance.
_PENALTY = 0.01


class RidgeFit:
    """Sums the normal equations of `layer(inputs) ≈ targets`, on the host in float64."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        size = layer.in_features + 1  # The last input is a constant, for the bias.
        self._gram = torch.zeros(size, size, dtype=torch.float64)
        self._moments = torch.zeros(size, layer.out_features, dtype=torch.float64)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Count `[n, in_features]` inputs with their `[n, out_features]` targets."""
        inputs = nn.functional.pad(inputs.cpu().double(), (0, 1), value=1.0)
        self._gram += inputs.T @ inputs
        self._moments += inputs.T @ targets.cpu().double()

    @torch.no_grad()
    def solve(self) -> None:
        """Write the solution into the layer."""
        count, sums = self._gram[-1, -1], self._gram[-1, :-1]
        scatter = (self._gram.diagonal()[:-1] - sums.square() / count).mean()
        penalty = torch.full_like(self._gram[0], _PENALTY * scatter.item() + 1e-6)
        penalty[-1] = 0
        solution = torch.linalg.solve(self._gram + penalty.diag(), self._moments).float()
        self._layer.weight.copy_(solution[:-1].T)
        self._layer.bias.copy_(solution[-1])
