"""Perturbations Δ of single tensors, which let a forward pass use W + εΔ without changing W."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gluetune.backbones.compact import is_updatable, rows_of, updating, values_of
from gluetune.backbones.matmul import fast_linear
from gluetune.core.substitution import Substitute
from gluetune.methods.zeroth_order.noise import Rows

# Large tensors are perturbed in blocks of about this many values, which bounds the temporary memory.
_BLOCK_VALUES = 2**22


def blocks(tensor: Tensor) -> list[Rows]:
    """Return indices that split a large tensor into blocks of rows.

    An accelerator cannot draw some rows of noise without the others, so there a tensor is one block.
    """
    if tensor.ndim < 2 or tensor.numel() <= _BLOCK_VALUES or not tensor.is_cpu:
        return [...]
    rows = max(1, _BLOCK_VALUES // (tensor.numel() // len(tensor)))
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def add_scaled(weight: Tensor, rows: Rows, values: Tensor, factor: float) -> None:
    """Add `factor * values` to those `rows` of `weight` in place."""
    if factor:  # Adding zero would still change a bit, by turning −0 into +0.
        with updating(weight, rows) as target:
            target.add_(values, alpha=factor)


class Perturbation(ABC):
    """The part of a direction Δ that belongs to one parameter, and has its shape."""

    @abstractmethod
    def __call__(self, rows: Rows = ...) -> Tensor:
        """Return those `rows` of Δ as a new tensor, which the caller may overwrite."""

    def add_to(self, weight: Tensor, factor: float) -> None:
        """Add `factor · Δ` to `weight` in place."""
        for rows in blocks(weight):
            add_scaled(weight, rows, self(rows), factor)

    def shift(self, weight: Tensor, offset: float, rows: Rows = ...) -> Tensor:
        """Return those `rows` of `weight + offset · Δ`."""
        values = self(rows)
        return torch.add(rows_of(weight, rows), values, alpha=offset, out=values)

    def linear(self, x: Tensor, w: Tensor, bias: Tensor | None, offset: float, transposed: bool) -> Tensor:
        """Return the output of a linear layer with the weight `w + offset · Δ`, a block at a time."""
        if transposed:
            return fast_linear(x, self.shift(w, offset).T, bias)
        outputs = [
            fast_linear(x, self.shift(w, offset, rows), None if bias is None else bias[rows])
            for rows in blocks(w)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


#: A direction Δ in parameter space, as the perturbation of each active parameter by name.
Direction = Mapping[str, Perturbation]


@dataclass(frozen=True)
class Dense(Perturbation):
    """A perturbation whose rows are computed anew at each use, so that it takes no memory."""

    draw: Callable[[Rows], Tensor]

    def __call__(self, rows: Rows = ...) -> Tensor:
        return self.draw(rows)


@dataclass(frozen=True)
class Cached(Perturbation):
    """A perturbation that is held in memory."""

    values: Tensor

    def __call__(self, rows: Rows = ...) -> Tensor:
        return self.values[rows].clone()

    def add_to(self, weight: Tensor, factor: float) -> None:
        add_scaled(weight, ..., self.values, factor)

    def shift(self, weight: Tensor, offset: float, rows: Rows = ...) -> Tensor:
        if rows is ...:
            return values_of(weight).add(self.values, alpha=offset)
        return rows_of(weight, rows).add(self.values[rows], alpha=offset)


@dataclass(frozen=True)
class LowRank(Perturbation):
    """The perturbation `U Vᵀ`, which a linear layer applies in factors: `x Wᵀ + ε (x V) Uᵀ`."""

    left: Tensor  # [rows, r]
    right: Tensor  # [..., r], with a row's shape in front

    def __call__(self, rows: Rows = ...) -> Tensor:
        return torch.inner(self.left[rows], self.right)

    def add_to(self, weight: Tensor, factor: float) -> None:
        if weight.ndim > 2 or is_updatable(weight):
            super().add_to(weight, factor)
        elif factor:
            weight.addmm_(self.left, self.right.T, alpha=factor)

    def linear(self, x: Tensor, w: Tensor, bias: Tensor | None, offset: float, transposed: bool) -> Tensor:
        inward, outward = (self.left, self.right) if transposed else (self.right, self.left)
        y = fast_linear(x, w.T if transposed else w, bias)
        thin = inward.T.contiguous() @ x.reshape(-1, x.shape[-1]).T  # BLAS is quicker in this order.
        y.view(-1, y.shape[-1]).addmm_(thin.T, outward.T, alpha=offset)
        return y


@dataclass(frozen=True)
class PerturbedWeight(Substitute):
    """The lazy value `weight + offset · delta`, which a forward pass uses in place of `weight`."""

    weight: Tensor
    delta: Perturbation
    offset: float

    def materialize(self) -> Tensor:
        return self.delta.shift(self.weight, self.offset)

    def rows(self, ids: Tensor) -> Tensor:
        distinct, inverse = ids.unique(return_inverse=True)
        return self.delta.shift(self.weight, self.offset, distinct)[inverse]

    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        return self.delta.linear(x, self.weight, bias, self.offset, transposed)
