"""How a linear layer computes its product, which a faster kernel may take over."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

from gluetune.core.devices import speedup
from gluetune.core.forward import Layer
from gluetune.core.interfaces import ABSENT

# The operator is what torch.compile itself emits, but it is not public, so it may go away.
_AVAILABLE = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# oneDNN prepares a kernel for each new shape, which a small matmul does not repay.
_MIN_INPUT_SIZE = 2**15
# Measured speed-ups lie far from this threshold, so every process on a machine makes the same choice.
_MIN_SPEEDUP = 1.3
_KERNEL = "_matmul_kernel"


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    """Run the linear `layer` on `x`, `[..., inputs]`, bypassing its edits and any patch of its `forward`."""
    if kernel := kernel_of(layer):
        return kernel(x)
    return plain_linear(layer, x)


def plain_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """Run the linear `layer` on `x` in floating point, whatever kernel has taken over its product."""
    if type(layer) is nn.Linear:
        return fast_linear(x, layer.weight, layer.bias)
    return type(layer).forward(layer, x)


def replace_matmul(layer: nn.Module, kernel: Layer | None) -> None:
    """Make `kernel(x)` compute `x Wᵀ + b` for the layer at a site, under its edits. None undoes that."""
    for name in (_KERNEL, "forward"):
        vars(layer).pop(name, None)
    if kernel:
        vars(layer).update({_KERNEL: kernel, "forward": kernel})


def speeds_up_prediction(device: torch.device) -> bool:
    """Return whether `fast_linear` may beat torch's linear layer in the pass that is starting."""
    return device.type == "cpu" and not torch.is_grad_enabled() and _onednn_is_faster()


def kernel_of(layer: nn.Module) -> Layer | None:
    """Return the kernel that has taken over the layer's product, if any has."""
    return vars(layer).get(_KERNEL)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x Wᵀ + bias`. Without gradients, large fp32 inputs use oneDNN where it beats torch's MKL."""
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    if plain and not traced and x.numel() >= _MIN_INPUT_SIZE and _onednn_is_faster():
        return _onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    """Measure whether oneDNN beats MKL here. It does on AMD processors with AVX-512, about twofold."""
    return _AVAILABLE and speedup(torch.device("cpu"), _onednn) > _MIN_SPEEDUP


@contextmanager
def restricted_vocabulary(head: nn.Linear, token_ids: Sequence[int]) -> Iterator[None]:
    """Make a language-model `head` compute only the logits of `token_ids`. Others become `ABSENT`."""

    def forward(x: Tensor) -> Tensor:
        rows = torch.tensor(token_ids, device=x.device)
        bias = None if head.bias is None else head.bias[rows]
        logits = nn.functional.linear(x, nn.functional.embedding(rows, head.weight), bias)
        return logits.new_full((*x.shape[:-1], head.out_features), ABSENT).index_copy_(-1, rows, logits)

    module: nn.Module = head
    original, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = original
