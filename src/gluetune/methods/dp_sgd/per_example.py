"""Each example's own gradient, from one backward pass over a whole batch where that is possible."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.lengths import grid
from gluetune.core.batch import Indices, on
from gluetune.methods.dp_sgd.watching import Operation, Watcher

# Up to this width of a matrix's thinner side, summing rows where they lie beats padding them for a product.
_THIN = 64


@dataclass
class Gradients:
    examples: int
    #: `[E, *shape]`
    whole: dict[Tensor, Tensor] = field(default_factory=dict)
    #: `[E, rows, m]` and `[E, rows, n]`, whose product `[E, m, n]` is too large to be worth forming.
    factored: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def norms(self) -> Tensor:
        """[E], each over all the parameters together."""
        squares = [
            torch.linalg.vector_norm(_as_stored(own).flatten(1), dim=1) ** 2 for own in self.whole.values()
        ]
        squares += [
            (left @ left.mT * (right @ right.mT)).sum((1, 2)) for left, right in self.factored.values()
        ]
        return torch.stack(squares).sum(0).clamp(min=0).sqrt() if squares else torch.zeros(self.examples)

    def weighted_sums(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """An example of weight 0 is left out, whatever its gradient holds."""
        kept = slice(None) if weights.all() else weights > 0
        weights = weights[kept]
        sums = {own: _weighted(weights, each[kept]) for own, each in self.whole.items()}
        for parameter, (left, right) in self.factored.items():
            weighted = left[kept] * weights[:, None, None]
            sums[parameter] = weighted.flatten(0, 1).T @ right[kept].flatten(0, 1)
        return sums

    def add(self, parameter: Tensor, each: Tensor) -> None:
        self.whole[parameter] = self.whole[parameter] + each if parameter in self.whole else each


def _as_stored(each: Tensor) -> Tensor:
    """Matrices that were found transposed are worked on that way, which saves copying them."""
    return each.mT if each.ndim == 3 and not each.is_contiguous() else each


def _weighted(weights: Tensor, each: Tensor) -> Tensor:
    total = torch.tensordot(weights, stored := _as_stored(each), 1)
    return total if stored is each else total.T


def one_at_a_time(loss: Tensor, parameters: Sequence[nn.Parameter]) -> Gradients:
    """For a batch of one example, where the ordinary gradient is that example's."""
    found = torch.autograd.grad(loss.sum(), parameters, allow_unused=True)
    return Gradients(
        1, {own: each[None] for own, each in zip(parameters, found, strict=True) if each is not None}
    )


def together(
    losses: Callable[[], Tensor], examples: int, parameters: Sequence[nn.Parameter]
) -> Gradients | None:
    """None if the pass used a parameter in a way that cannot be told apart by example."""
    with Watcher(parameters) as watcher:
        total = losses().sum()
    outputs = [operation.output for operation in watcher.operations]
    found = torch.autograd.grad(total, [*outputs, *parameters], allow_unused=True)
    if any(unseen is not None for unseen in found[len(outputs) :]):
        return None
    gradients = Gradients(examples)
    products = _gather(watcher.operations, found, gradients)
    for weight in [own for own in (*gradients.whole, *products) if not own.is_leaf]:
        each = gradients.whole.pop(weight) if weight in gradients.whole else _multiplied(products.pop(weight))
        # A weight that is built from parameters, as from a tensor train's cores, passes its gradients on.
        behind = torch.autograd.grad(
            weight,
            [*outputs, *parameters],
            each.to(weight.dtype),
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        if any(from_rows is not None for from_rows in behind[: len(outputs)]):
            return None
        for parameter, own in zip(parameters, behind[len(outputs) :], strict=True):
            if own is not None:
                gradients.add(parameter, own)
    for weight, factors in products.items():
        rows = sum(own.layout.most_rows for own in factors)
        if weight in gradients.whole or rows * sum(weight.shape) > weight.numel():
            gradients.add(weight, _multiplied(factors))
        else:
            lefts, rights = zip(*(own.padded() for own in factors), strict=True)
            gradients.factored[weight] = torch.cat(lefts, 1), torch.cat(rights, 1)
    return gradients


def _gather(
    operations: Sequence[Operation], found: Sequence[Tensor | None], gradients: Gradients
) -> dict[Tensor, list["_Factors"]]:
    """Add the vectors' gradients to `gradients`, and return the factors of the matrices'."""
    products = defaultdict(list)
    layouts: dict[bytes, _ByExample] = {}
    for (_, example_index, uses), g in zip(operations, found, strict=False):
        if g is None:
            continue
        if (key := example_index.tobytes()) not in layouts:
            layouts[key] = _ByExample(example_index, gradients.examples, g.device)
        layout = layouts[key]
        for weight, x, transposed in uses:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            if weight.ndim == 1:
                rows = g.to(dtype) if x is None else g.to(dtype) * x
                gradients.add(weight, layout.sums(rows))
                continue
            assert x is not None
            left, right = (x, g) if transposed else (g, x)
            products[weight].append(_Factors(left.flatten(0, -2), right.flatten(0, -2), layout, dtype))
    return products


class _ByExample:
    """Flat rows, regrouped by the example that each belongs to. One's overflow never reaches another's."""

    def __init__(self, example_index: Indices, examples: int, device: torch.device) -> None:
        self._counts, self._order = (
            np.bincount(example_index, minlength=examples),
            np.argsort(example_index, kind="stable"),
        )
        self._starts = np.cumsum(self._counts) - self._counts
        self._owners, self._device = on(device, example_index), device
        self._bags: dict[int, list[Tensor]] = {}
        self.most_rows = int(self._counts.max())

    def sums(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(0, -2)
        return rows.new_zeros(len(self._counts), rows.shape[1]).index_add_(0, self._owners, rows)

    def outer_sums(self, thin: Tensor, wide: Tensor) -> Tensor:
        """`[E, thin, wide]`. Each is a bag of an example's `wide` rows, weighted by a column of `thin`."""
        width = thin.shape[1]
        if width not in self._bags:
            sizes = np.repeat(self._counts, width)
            offsets = np.cumsum(sizes) - sizes
            bags = np.repeat(np.arange(len(sizes)), sizes)
            rows = self._order[self._starts[bags // width] + np.arange(len(bags)) - offsets[bags]]
            self._bags[width] = [
                on(self._device, own) for own in (rows, offsets, rows * width + bags % width)
            ]
        members, firsts, entries = self._bags[width]
        sums = nn.functional.embedding_bag(
            members, wide, firsts, mode="sum", per_sample_weights=thin.take(entries)
        )
        return sums.unflatten(0, (-1, width))

    def padded(self, rows: Tensor) -> Tensor:
        cells, real = self._grid
        return rows.index_select(0, cells).unflatten(0, real.shape).masked_fill_(~real[..., None], 0)

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor]:
        cells, real = grid(self._starts, self._counts)
        return on(self._device, self._order[cells].ravel()), on(self._device, real)


class _Factors(NamedTuple):
    """`[rows, m]` and `[rows, n]`. Each row adds their outer product to its example's gradient."""

    left: Tensor
    right: Tensor
    layout: _ByExample
    dtype: torch.dtype

    def padded(self) -> tuple[Tensor, Tensor]:
        return self.layout.padded(self.left).to(self.dtype), self.layout.padded(self.right).to(self.dtype)

    def multiplied(self) -> Tensor:
        """[E, m, n]"""
        m, n = self.left.shape[1], self.right.shape[1]
        if min(m, n) > _THIN:
            left, right = self.padded()
            return left.mT @ right
        left, right = self.left.to(self.dtype), self.right.to(self.dtype)
        return self.layout.outer_sums(left, right) if m <= n else self.layout.outer_sums(right, left).mT


def _multiplied(factors: Sequence[_Factors]) -> Tensor:
    first, *rest = (own.multiplied() for own in factors)
    return sum(rest, first)
