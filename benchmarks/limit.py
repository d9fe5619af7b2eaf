"""The arithmetic that a step cannot do without, and the rate at which the machine could do it."""

import time
from collections.abc import Sequence

import torch
import transformers

from gluetune.core import devices


def useful_operations(config: transformers.PretrainedConfig, method: str, lengths: Sequence[int]) -> float:
    """Multiplications and additions in the products of a BERT-shaped classifier, on lines of `lengths`.

    Padding does not count. Nor does what the last block would compute for tokens that nothing reads.
    """
    width, depth, tokens = config.hidden_size, config.num_hidden_layers, sum(lengths)
    keys_and_values, rest = 2 * width**2, 2 * width**2 + 2 * width * config.intermediate_size
    linear = 2 * (depth * tokens * keys_and_values + ((depth - 1) * tokens + len(lengths)) * rest)
    attention = 4 * width * ((depth - 1) * sum(length**2 for length in lengths) + tokens)
    if method == "full":  # The backward pass makes a product for the inputs and one for the weights.
        return 3 * linear + 3 * attention
    nothing_below_trains = 2 * tokens * 3 * width**2
    return 2 * linear - nothing_below_trains + 3 * attention


def operations_per_second(device: torch.device) -> float:
    """The best of a few large products, in the precision that training uses here."""
    side = 2048 if device.type == "cpu" else 8192
    dtype = torch.bfloat16 if devices.bf16_is_fast(device) else torch.float32
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        torch.nn.functional.linear(left, right)
        devices.synchronise(device)
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)
