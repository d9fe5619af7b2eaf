"""FlashAttention over packed lines of any lengths, with no padding and no mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

# `torch.nn.attention.varlen` wraps this operator without its dropout. It is not public, so it may go away.
_AVAILABLE = torch.backends.cuda.is_flash_attention_available() and hasattr(
    torch.ops.aten, "_flash_attention_forward"
)
_WIDTHS = range(8, 129, 8)


def accepts(value: Tensor) -> bool:
    """bf16 is only chosen on GPUs that are new enough for the kernel, but a user may demand it on others."""
    suited = value.is_cuda and value.dtype == torch.bfloat16 and value.shape[-1] in _WIDTHS
    return _AVAILABLE and suited and torch.cuda.get_device_capability(value.device) >= (8, 0)


def attend(
    inputs: Sequence[Tensor],
    bounds: Tensor,
    longest: int,
    *,
    scale: float,
    dropout: float,
    causal: bool,
    window: int | None,
) -> Tensor:
    """Queries, keys and values of `[1, heads, T, width]` to `[1, T, heads, width]`.

    `bounds` are where the lines begin and the last one ends, in int32.
    """
    query, key, value = (own.squeeze(0).transpose(0, 1) for own in inputs)
    behind = window - 1 if window else None
    ahead = 0 if causal and window else behind
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, bounds, bounds, longest, longest, dropout, causal),
        return_debug_mask=False,
        scale=scale,
        window_size_left=behind,
        window_size_right=ahead,
    )[0].unsqueeze(0)
