"""Keep the answers of an int8 model the same in every batch.

An fp32 sum depends in its last bit on the shape of the batch, which decides the order of its terms. In fp32
that stays a last bit. In int8 it sometimes tips a value into the next byte, which tips many more in the next
layer, until the logits differ by the whole rounding error. Integer products are exact, so it is enough to
compute the few other sums in fp64, whose result almost always rounds to the same fp32 value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gluetune.backbones.transformer import Transformer
from gluetune.core.forward import Pass

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "addmm_", "baddbmm", "einsum", "conv1d")
# The last two have no sum. Like GELU's tanh form, they round the end of a thread's share in another way.
_WIDENED = frozenset({*_PRODUCTS, "scaled_dot_product_attention", "softmax", "sigmoid", "silu"})


def make_batch_invariant(backbone: Transformer) -> None:
    """Widen the sums in each of the backbone's passes that needs no gradient."""
    module: nn.Module = backbone
    module.forward = partial(_forward, backbone)


def _forward(backbone: Transformer, run: Pass) -> Tensor:
    if torch.is_grad_enabled():
        return type(backbone).forward(backbone, run)
    vocabulary = backbone.hf_model.get_output_embeddings()
    with _WideSums(None if vocabulary is None else vocabulary.weight):
        return type(backbone).forward(backbone, run)


class _WideSums(TorchFunctionMode):
    """A context in which the operations in `_WIDENED` compute in fp64 and return fp32."""

    def __init__(self, vocabulary: Tensor | None) -> None:
        super().__init__()
        # A language model's head is large, and nothing is rounded after it.
        self._vocabulary = vocabulary

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "_linear_pointwise":  # This is oneDNN's product, which has no fp64.
            func, args, name = nn.functional.linear, args[:3], "linear"
        if name not in _WIDENED and kwargs.get("approximate") != "tanh":
            return func(*args, **kwargs)
        tensors = list(filter(_is_fp32, args))
        if not tensors or any(tensor is self._vocabulary for tensor in tensors):
            return func(*args, **kwargs)
        result = func(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})
        if name == "addmm_" or kwargs.get("inplace"):
            return args[0].copy_(result)
        return result.float() if kwargs.get("out") is None else kwargs["out"].copy_(result)


def _is_fp32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _wide(value: Any) -> Any:
    if value is torch.float32:
        return torch.float64
    return value.double() if _is_fp32(value) else value
