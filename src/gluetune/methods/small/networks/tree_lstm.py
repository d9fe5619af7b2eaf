"""The constituency Tree-LSTM (Tai et al. 2015)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.options import TreeLstmOptions
from gluetune.methods.small.trees import TreeNetwork
from gluetune.tasks.task import Task


class TreeLstm(TreeNetwork):
    """A node's state is `[h; c]`."""

    def __init__(self, options: TreeLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.features = options.units
        self.leaf = nn.Linear(width, 2 * options.units)
        self.gates = nn.Linear(2 * options.units, 5 * options.units)

    def leaves(self, vectors: Tensor, own: Tensor) -> Tensor:
        c, o = self.leaf(vectors).chunk(2, -1)
        return torch.cat([o.sigmoid() * c.tanh(), c], -1)

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        (h_left, c_left), (h_right, c_right) = left.chunk(2, -1), right.chunk(2, -1)
        u, i, o, f_left, f_right = self.gates(torch.cat([h_left, h_right], -1)).chunk(5, -1)
        c = i.sigmoid() * u.tanh() + f_left.sigmoid() * c_left + f_right.sigmoid() * c_right
        return torch.cat([o.sigmoid() * c.tanh(), c], -1)
