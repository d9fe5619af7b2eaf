"""Cheaper linear layers. With no gradient they go through oneDNN where it beats torch's default, MKL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from gluetune.core.devices import speedup
from gluetune.core.interfaces import ABSENT

# The operator is what torch.compile itself emits, but it is not public, so it may go away.
_AVAILABLE = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Each new shape costs oneDNN a set-up, which small products do not repay.
_FEWEST_INPUTS = 2**15
# Processors lie far to either side of this, so that every process on one machine rounds alike.
_CLEAR_SPEEDUP = 1.3


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return product(x, layer.weight, layer.bias)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    watched = torch.is_grad_enabled() or torch.compiler.is_compiling()
    if plain and not watched and x.numel() >= _FEWEST_INPUTS and _onednn_is_faster():
        return _onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    """It is about twice as fast on AMD's processors with AVX-512, and a little slower on those without."""
    return _AVAILABLE and speedup(torch.device("cpu"), _onednn) > _CLEAR_SPEEDUP


@contextmanager
def scoring_only(head: nn.Linear, words: Sequence[int]) -> Iterator[None]:
    """Inside, a language-model head reads the rows of `words` alone, and rules every other word out."""

    def forward(x: Tensor) -> Tensor:
        rows = torch.tensor(words, device=x.device)
        bias = None if head.bias is None else head.bias[rows]
        logits = nn.functional.linear(x, nn.functional.embedding(rows, head.weight), bias)
        return logits.new_full((*x.shape[:-1], head.out_features), ABSENT).index_copy_(-1, rows, logits)

    module: nn.Module = head
    usual, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = usual
