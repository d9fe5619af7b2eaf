"""Two recursive networks over a binary parse tree: the Tree-LSTM and the MV-RNN."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.options import MvRnnOptions, TreeLstmOptions
from gluetune.methods.small.trees import TreeNetwork
from gluetune.tasks.task import Task

_NOISE = 0.01


class TreeLstm(TreeNetwork):
    """The constituency Tree-LSTM (Tai et al. 2015), whose node state is `[h; c]`.

    A parent's gates are affine in its children's h, with a forget gate for each child:
    `c = i ⊙ u + f_left ⊙ c_left + f_right ⊙ c_right`.
    """

    def __init__(self, options: TreeLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.features = options.units
        self.leaf = nn.Linear(width, 2 * options.units)
        self.gates = nn.Linear(2 * options.units, 5 * options.units)

    def leaves(self, vectors: Tensor, word_parameters: Tensor) -> Tensor:
        c, o = self.leaf(vectors).chunk(2, -1)
        return torch.cat([o.sigmoid() * c.tanh(), c], -1)

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        (h_left, c_left), (h_right, c_right) = left.chunk(2, -1), right.chunk(2, -1)
        u, i, o, f_left, f_right = self.gates(torch.cat([h_left, h_right], -1)).chunk(5, -1)
        c = i.sigmoid() * u.tanh() + f_left.sigmoid() * c_left + f_right.sigmoid() * c_right
        return torch.cat([o.sigmoid() * c.tanh(), c], -1)


class MvRnn(TreeNetwork):
    """The matrix-vector recursive network (Socher et al. 2012), whose node state is a vector and a matrix.

    Children (a, A) and (b, B) give the vector `tanh(W·[B·a; A·b])` and the matrix `W_M·[A; B]`. Both weights
    start near the mean of the two children. A word's vector is a linear map of its embedding, and its matrix
    is the identity plus a low-rank product.
    """

    def __init__(self, options: MvRnnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = self.features = options.units
        self.parameters_per_word, self.narrow = 2 * units * options.rank, nn.Linear(width, units)
        halves = torch.eye(units).repeat(1, 2) / 2
        self.w, self.w_m = (nn.Parameter(halves + _NOISE * torch.randn(units, 2 * units)) for _ in range(2))

    def leaves(self, vectors: Tensor, word_parameters: Tensor) -> Tensor:
        u, v = word_parameters.unflatten(1, (2, self.features, -1)).unbind(1)
        matrices = torch.eye(self.features, device=word_parameters.device) + u @ v.mT
        return torch.cat([self.narrow(vectors), matrices.flatten(1)], 1)

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        units = self.features
        a, b = left[:, :units, None], right[:, :units, None]
        a_matrix, b_matrix = (state[:, units:].unflatten(1, (units, units)) for state in (left, right))
        vector = (torch.cat([b_matrix @ a, a_matrix @ b], 1)[..., 0] @ self.w.T).tanh()
        return torch.cat([vector, (self.w_m @ torch.cat([a_matrix, b_matrix], 1)).flatten(1)], 1)
