"""Linear layers through oneDNN where no gradient is needed, since on x86 it beats torch's default, MKL."""

import torch
from torch import Tensor, nn

# The operator is what torch.compile itself emits, but it is not public, so it may go away.
_AVAILABLE = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Each new shape costs oneDNN a set-up, which small products do not repay.
_FEWEST_INPUTS = 2**15


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    plain = (
        x.is_cpu and x.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )
    watched = torch.is_grad_enabled() or torch.compiler.is_compiling()
    if _AVAILABLE and plain and not watched and x.numel() >= _FEWEST_INPUTS:
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    return nn.functional.linear(x, layer.weight, layer.bias)
