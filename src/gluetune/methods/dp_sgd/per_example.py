"""Compute per-example gradients for DP-SGD, from one backward pass over a batch where that is possible."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from gluetune.backbones.lengths import grid
from gluetune.core.batch import Indices, on
from gluetune.methods.dp_sgd.tracing import Operation, Tracer

# If a matrix's shorter side is at most this, summing its rows in place is faster than a padded matmul.
_THIN = 64


@dataclass
class Gradients:
    """The gradients of each of E examples, by parameter.

    Attributes:
        examples: E.
        dense: Gradients that are held in full, as `[E, *shape]`.
        factored: Gradients of matrices that are too large to hold as `[E, m, n]`, as the two factors `[E,
            rows, m]` and `[E, rows, n]`. Their norms are computed by ghost clipping.
    """

    examples: int
    dense: dict[Tensor, Tensor] = field(default_factory=dict)
    factored: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def norms(self) -> Tensor:
        """Return each example's gradient norm over all the parameters together, `[E]`."""
        squares = [vector_norm(_as_stored(grads).flatten(1), dim=1) ** 2 for grads in self.dense.values()]
        for left, right in self.factored.values():
            squares.append((left @ left.mT * (right @ right.mT)).sum((1, 2)))
        return torch.stack(squares).sum(0).clamp(min=0).sqrt() if squares else torch.zeros(self.examples)

    def weighted_sums(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return each parameter's gradient summed over the examples with `weights`, `[E]`.

        An example of weight 0 is left out, even if its gradient is not finite.
        """
        kept = slice(None) if weights.all() else weights > 0
        weights = weights[kept]
        sums = {parameter: _weighted(weights, grads[kept]) for parameter, grads in self.dense.items()}
        for parameter, (left, right) in self.factored.items():
            weighted = left[kept] * weights[:, None, None]
            sums[parameter] = weighted.flatten(0, 1).T @ right[kept].flatten(0, 1)
        return sums

    def add(self, parameter: Tensor, grads: Tensor) -> None:
        """Accumulate `grads`, `[E, *shape]`, into the gradients of `parameter`."""
        self.dense[parameter] = self.dense[parameter] + grads if parameter in self.dense else grads


def _as_stored(grads: Tensor) -> Tensor:
    """Return `[E, m, n]` gradients in their memory order, so that transposed ones need no copy."""
    return grads.mT if grads.ndim == 3 and not grads.is_contiguous() else grads


def _weighted(weights: Tensor, grads: Tensor) -> Tensor:
    total = torch.tensordot(weights, stored := _as_stored(grads), 1)
    return total if stored is grads else total.T


def of_one_example(loss: Tensor, parameters: Sequence[nn.Parameter]) -> Gradients:
    """Return the gradients of a batch of one example, by an ordinary backward pass."""
    found = torch.autograd.grad(loss.sum(), parameters, allow_unused=True)
    pairs = zip(parameters, found, strict=True)
    return Gradients(1, {parameter: gradient[None] for parameter, gradient in pairs if gradient is not None})


def in_one_pass(
    losses: Callable[[], Tensor], examples: int, parameters: Sequence[nn.Parameter]
) -> Gradients | None:
    """Return every example's gradients from one traced forward and backward pass.

    Args:
        losses: Runs the forward pass, and returns the losses, `[E]`.
        examples: E.
        parameters: The parameters to differentiate by.

    Returns:
        The gradients, or None if the pass used a parameter in a way that cannot be split by example.
    """
    with Tracer(parameters) as tracer:
        total = losses().sum()
    outputs = [operation.output for operation in tracer.operations]
    backpropagate = partial(torch.autograd.grad, inputs=[*outputs, *parameters], allow_unused=True)
    found = backpropagate(total)
    if any(untraced is not None for untraced in found[len(outputs) :]):
        return None
    gradients = Gradients(examples)
    factors_of = _gather(tracer.operations, found, gradients)
    for weight in [tensor for tensor in (*gradients.dense, *factors_of) if not tensor.is_leaf]:
        grads = (
            gradients.dense.pop(weight) if weight in gradients.dense else _multiplied(factors_of.pop(weight))
        )
        # A weight that is computed from parameters, such as a tensor train, passes its gradients on to them.
        grads = grads.to(weight.dtype)
        upstream = backpropagate(weight, grad_outputs=grads, retain_graph=True, is_grads_batched=True)
        if any(from_rows is not None for from_rows in upstream[: len(outputs)]):
            return None
        for parameter, gradient in zip(parameters, upstream[len(outputs) :], strict=True):
            if gradient is not None:
                gradients.add(parameter, gradient)
    for weight, factors in factors_of.items():
        rows = sum(factor.layout.max_rows for factor in factors)
        if weight in gradients.dense or rows * sum(weight.shape) > weight.numel():
            gradients.add(weight, _multiplied(factors))
        else:
            lefts, rights = zip(*(factor.padded() for factor in factors), strict=True)
            gradients.factored[weight] = torch.cat(lefts, 1), torch.cat(rights, 1)
    return gradients


def _gather(
    operations: Sequence[Operation], found: Sequence[Tensor | None], gradients: Gradients
) -> dict[Tensor, list["_Factors"]]:
    """Add the vectors' per-example gradients to `gradients`, and return those of the matrices as factors."""
    factors_of = defaultdict(list)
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
            factors_of[weight].append(_Factors(left.flatten(0, -2), right.flatten(0, -2), layout, dtype))
    return factors_of


class _ByExample:
    """Regroups flat rows by their example, in such a way that one example's NaN never reaches another."""

    def __init__(self, example_index: Indices, examples: int, device: torch.device) -> None:
        self._counts = np.bincount(example_index, minlength=examples)
        self._order = np.argsort(example_index, kind="stable")
        self._starts = np.cumsum(self._counts) - self._counts
        self._example_index, self._device = on(device, example_index), device
        self._bags: dict[int, list[Tensor]] = {}
        self.max_rows = int(self._counts.max())

    def sums(self, rows: Tensor) -> Tensor:
        """Return the sum of each example's `rows`, `[E, width]`."""
        rows = rows.flatten(0, -2)
        return rows.new_zeros(len(self._counts), rows.shape[1]).index_add_(0, self._example_index, rows)

    def outer_sums(self, thin: Tensor, wide: Tensor) -> Tensor:
        """Return each example's sum of the outer products of its rows, `[E, thin, wide]`.

        Each row of the result is an embedding bag of the example's `wide` rows, weighted by a column of
        `thin`.
        """
        width = thin.shape[1]
        if width not in self._bags:
            sizes = np.repeat(self._counts, width)
            offsets = np.cumsum(sizes) - sizes
            bags = np.repeat(np.arange(len(sizes)), sizes)
            rows = self._order[self._starts[bags // width] + np.arange(len(bags)) - offsets[bags]]
            self._bags[width] = [on(self._device, x) for x in (rows, offsets, rows * width + bags % width)]
        members, firsts, entries = self._bags[width]
        weights = thin.take(entries)
        sums = nn.functional.embedding_bag(members, wide, firsts, mode="sum", per_sample_weights=weights)
        return sums.unflatten(0, (-1, width))

    def padded(self, rows: Tensor) -> Tensor:
        """Return `rows` as `[E, max_rows, width]`, padded with zeros."""
        cells, real = self._grid
        return rows.index_select(0, cells).unflatten(0, real.shape).masked_fill_(~real[..., None], 0)

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor]:
        cells, real = grid(self._starts, self._counts)
        return on(self._device, self._order[cells].ravel()), on(self._device, real)


class _Factors(NamedTuple):
    """A matrix's gradients as two factors, `[rows, m]` and `[rows, n]`, whose rows' outer products add up."""

    left: Tensor
    right: Tensor
    layout: _ByExample
    dtype: torch.dtype

    def padded(self) -> tuple[Tensor, Tensor]:
        return self.layout.padded(self.left).to(self.dtype), self.layout.padded(self.right).to(self.dtype)

    def multiplied(self) -> Tensor:
        """Return the per-example gradients in full, `[E, m, n]`."""
        m, n = self.left.shape[1], self.right.shape[1]
        if min(m, n) > _THIN:
            left, right = self.padded()
            return left.mT @ right
        left, right = self.left.to(self.dtype), self.right.to(self.dtype)
        return self.layout.outer_sums(left, right) if m <= n else self.layout.outer_sums(right, left).mT


def _multiplied(factors: Sequence[_Factors]) -> Tensor:
    first, *rest = (factor.multiplied() for factor in factors)
    return sum(rest, first)
