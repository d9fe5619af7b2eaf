"""`--compile`: run a transformer's blocks through `torch.compile`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gluetune.backbones.attention import Packing
from gluetune.errors import UsageError

# One function serves every model of a family, and each model needs a few graphs: with and without dropout,
# and with or without gradients for its input or its weights.
_MOST_GRAPHS = 64


def check_compiler(device: torch.device) -> None:
    """Refuse `--compile` on a CPU that has no C++ compiler, which would fail only at the first step."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        if device.type == "cpu":
            get_cpp_compiler()
    except InvalidCxxCompiler:
        remedy = "Install one such as g++, name it in CXX, or drop --compile."
        raise UsageError("unsupported", f"--compile needs a C++ compiler on a CPU. {remedy}") from None


@cache
def compiled(forward: Callable[..., Any], *, cuda_graphs: bool) -> Callable[..., Any]:
    """Compile `forward(block, states, ...)` as one graph for every block and every size of batch.

    Args:
        forward: A block's forward pass, which takes the block as its first argument.
        cuda_graphs: Whether to record a CUDA graph for each size, and replay it. The gradients that such a
            graph returns are overwritten by its next replay, so they must be copied before they accumulate.
    """
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    graph = torch.compile(forward, fullgraph=True, mode="reduce-overhead" if cuda_graphs else None)

    def run(block: Any, states: Tensor, *args: Any, packing: Packing, **kwargs: Any) -> Any:
        # Only the batch's sizes are dynamic. Those of the model stay constants, which gives faster kernels.
        torch._dynamo.maybe_mark_dynamic(states, 1)
        for rotation in kwargs.get("position_embeddings") or ():
            torch._dynamo.maybe_mark_dynamic(rotation, 1)
        for index in packing.indices():
            torch._dynamo.maybe_mark_dynamic(index, list(range(index.ndim)))
        output = graph(block, states, *args, packing=packing, **kwargs)
        # Unless a backward pass is pending, torch frees a CUDA graph's output as the next block starts.
        return output.clone() if cuda_graphs else output

    return run
