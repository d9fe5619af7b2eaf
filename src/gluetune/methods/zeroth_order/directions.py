"""One tensor's share of a direction Δ, and the tensor as a probe sees it: W + εΔ, with W left untouched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gluetune.backbones.matmul import product
from gluetune.core.substitution import Substitute
from gluetune.methods.zeroth_order.noise import Rows

# No temporary is much larger than this, whatever the size of the vocabulary.
_BLOCK_VALUES = 2**22


def blocks(tensor: Tensor) -> list[Rows]:
    """An accelerator cannot draw some rows without the others, so there a tensor is one block."""
    if tensor.ndim < 2 or tensor.numel() <= _BLOCK_VALUES or not tensor.is_cpu:
        return [...]
    rows = max(1, _BLOCK_VALUES // tensor[0].numel())
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def add_scaled(target: Tensor, values: Tensor, factor: float) -> None:
    if factor:  # Even adding zero would change a bit, the sign of −0.
        target.add_(values, alpha=factor)


class Share(ABC):
    @abstractmethod
    def __call__(self, rows: Rows = ...) -> Tensor:
        """A new tensor, which the caller may overwrite."""

    def add_to(self, weight: Tensor, factor: float) -> None:
        for rows in blocks(weight):
            add_scaled(weight[rows], self(rows), factor)

    def shift(self, weight: Tensor, offset: float, rows: Rows = ...) -> Tensor:
        """Those rows of `weight + offset · Δ`."""
        values = self(rows)
        return torch.add(weight[rows], values, alpha=offset, out=values)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, offset: float, transposed: bool
    ) -> Tensor:
        if transposed:
            return product(x, self.shift(weight, offset).T, bias)
        outputs = [
            product(x, self.shift(weight, offset, rows), None if bias is None else bias[rows])
            for rows in blocks(weight)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


#: By name, the share of each tensor that moves.
Direction = Mapping[str, Share]


@dataclass(frozen=True)
class Dense(Share):
    draw: Callable[[Rows], Tensor]

    def __call__(self, rows: Rows = ...) -> Tensor:
        return self.draw(rows)


@dataclass(frozen=True)
class Kept(Share):
    values: Tensor

    def __call__(self, rows: Rows = ...) -> Tensor:
        return self.values[rows].clone()

    def add_to(self, weight: Tensor, factor: float) -> None:
        add_scaled(weight, self.values, factor)

    def shift(self, weight: Tensor, offset: float, rows: Rows = ...) -> Tensor:
        if rows is ...:
            return weight.add(self.values, alpha=offset)
        return weight[rows].add(self.values[rows], alpha=offset)


@dataclass(frozen=True)
class LowRank(Share):
    """`left rightᵀ`, which a linear layer never writes out: x (W + ε U Vᵀ)ᵀ = x Wᵀ + ε (x V) Uᵀ."""

    left: Tensor  # [rows, r]
    right: Tensor  # [..., r], with a row's shape in front

    def __call__(self, rows: Rows = ...) -> Tensor:
        return torch.inner(self.left[rows], self.right)

    def add_to(self, weight: Tensor, factor: float) -> None:
        if weight.ndim > 2:
            super().add_to(weight, factor)
        elif factor:
            weight.addmm_(self.left, self.right.T, alpha=factor)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, offset: float, transposed: bool
    ) -> Tensor:
        inward, outward = (self.left, self.right) if transposed else (self.right, self.left)
        y = product(x, weight.T if transposed else weight, bias)
        thin = inward.T.contiguous() @ x.reshape(-1, x.shape[-1]).T  # The way round that BLAS is quick at.
        y.view(-1, y.shape[-1]).addmm_(thin.T, outward.T, alpha=offset)
        return y


@dataclass(frozen=True)
class Shifted(Substitute):
    weight: Tensor
    share: Share
    offset: float

    def whole(self) -> Tensor:
        return self.share.shift(self.weight, self.offset)

    def rows(self, ids: Tensor) -> Tensor:
        distinct, places = ids.unique(return_inverse=True)
        return self.share.shift(self.weight, self.offset, distinct)[places]

    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        return self.share.linear(x, self.weight, bias, self.offset, transposed)
