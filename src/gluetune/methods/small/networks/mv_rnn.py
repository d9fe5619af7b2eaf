"""The matrix-vector recursive network (Socher et al. 2012 and 2013)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.options import MvRnnOptions
from gluetune.methods.small.trees import TreeNetwork
from gluetune.tasks.task import Task

_NOISE = 0.01


class MvRnn(TreeNetwork):
    """A node's state is its vector and its matrix: `p = tanh(W·[B·a; A·b])` and `P = W_M·[A; B]`.

    Both weights start near the mean of the two children. A word's vector is a linear map of its usual one.
    """

    def __init__(self, options: MvRnnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = self.features = options.units
        self.own_values, self.narrow = 2 * units * options.rank, nn.Linear(width, units)
        halves = torch.eye(units).repeat(1, 2) / 2
        self.w, self.w_m = (nn.Parameter(halves + _NOISE * torch.randn(units, 2 * units)) for _ in range(2))

    def leaves(self, vectors: Tensor, own: Tensor) -> Tensor:
        u, v = own.unflatten(1, (2, self.features, -1)).unbind(1)
        matrices = torch.eye(self.features, device=own.device) + u @ v.mT
        return torch.cat([self.narrow(vectors), matrices.flatten(1)], 1)

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        units = self.features
        a, b = left[:, :units, None], right[:, :units, None]
        of_a, of_b = (state[:, units:].unflatten(1, (units, units)) for state in (left, right))
        vector = (torch.cat([of_b @ a, of_a @ b], 1)[..., 0] @ self.w.T).tanh()
        return torch.cat([vector, (self.w_m @ torch.cat([of_a, of_b], 1)).flatten(1)], 1)
