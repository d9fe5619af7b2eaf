"""bf16 working copies of fp32 master weights, made in one call where autocast would cast each by itself."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gluetune.backbones.hooks import Override


def working_weights(modules: Iterable[nn.Module]) -> list[Override]:
    """Return overrides that give `modules` bf16 copies of their fp32 parameters for one call.

    The copies' gradients reach the parameters in fp32, so an optimiser sees no difference.
    """
    masters = [
        (module._parameters, name, parameter)
        for module in modules
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.dtype == torch.float32
    ]
    copies = _CastAll.apply(*(parameter for _, _, parameter in masters)) if masters else ()
    return [(values, name, copy) for (values, name, _), copy in zip(masters, copies, strict=True)]


class _CastAll(torch.autograd.Function):
    """Casts many tensors to bf16, and their gradients back to fp32, with one kernel launch each way."""

    @staticmethod
    def forward(ctx: Any, *masters: Tensor) -> tuple[Tensor, ...]:
        copies = _cast(masters, torch.bfloat16)
        ctx.set_materialize_grads(False)  # AdamW would move a weight whose gradient was zero and not None.
        pairs = zip(copies, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, trains in pairs if not trains))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        cast = iter(_cast([gradient for gradient in gradients if gradient is not None], torch.float32))
        return tuple(None if gradient is None else next(cast) for gradient in gradients)


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return copies of `tensors` in `dtype`. Those of one shape share an allocation."""
    counts = Counter(tensor.shape for tensor in tensors)
    empty = {
        shape: iter(tensors[0].new_empty(count, *shape, dtype=dtype).unbind())
        for shape, count in counts.items()
    }
    copies = [next(empty[tensor.shape]) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies
