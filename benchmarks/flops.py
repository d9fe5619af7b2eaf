"""Count the FLOPs that a training step needs, and measure the machine's peak FLOP/s, for `speed.py`."""

import time
from collections.abc import Sequence

import torch
import transformers

from gluetune.core import devices


def useful_flops(config: transformers.PretrainedConfig, method: str, lengths: Sequence[int]) -> float:
    """Return the matmul FLOPs of one training step of a BERT-shaped classifier on sequences of `lengths`.

    Padding does not count. Nor does the last layer's work on tokens whose outputs are unused.
    """
    width, depth, tokens = config.hidden_size, config.num_hidden_layers, sum(lengths)
    keys_and_values, rest = 2 * width**2, 2 * width**2 + 2 * width * config.intermediate_size
    linear = 2 * (depth * tokens * keys_and_values + ((depth - 1) * tokens + len(lengths)) * rest)
    attention = 4 * width * ((depth - 1) * sum(length**2 for length in lengths) + tokens)
    if method == "full":  # The backward pass has one matmul for the inputs and one for the weights.
        return 3 * linear + 3 * attention
    first_layer_input_gradients = 2 * tokens * 3 * width**2
    return 2 * linear - first_layer_input_gradients + 3 * attention


def peak_flops_per_second(device: torch.device) -> float:
    """Return the best FLOP/s of a few large matmuls, in the precision that training uses on `device`."""
    side = 2048 if device.type == "cpu" else 8192
    dtype = torch.bfloat16 if devices.bf16_is_fast(device) else torch.float32
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        torch.nn.functional.linear(left, right)
        devices.synchronise(device)
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)
