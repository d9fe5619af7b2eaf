"""The pooling, windowing and recurrence that several networks share.

Throughout, `x` is `[sequences, length, width]`, padded on the right, and `mask` is `[sequences, length]` and
true at real tokens.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT

State = tuple[Tensor, ...]


def max_pool(x: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum of `x` over each sequence's real tokens, `[sequences, width]`."""
    return x.masked_fill(~mask[..., None], ABSENT).amax(1)


def mean_pool(x: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `x` over each sequence's real tokens, `[sequences, width]`."""
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def attention_pool(x: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `x` weighted by the softmax of `scores`, `[sequences, length, 1]`."""
    return (x * scores.masked_fill(~mask[..., None], ABSENT).softmax(1)).sum(1)


def gather_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Return each sequence's vectors at its `positions`, `[sequences, count]`."""
    return x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


def last_state(x: Tensor, mask: Tensor) -> Tensor:
    """Return the vector at each sequence's last real token, `[sequences, width]`."""
    return gather_positions(x, mask.sum(1, keepdim=True) - 1)[:, 0]


def reverse_tokens(x: Tensor, mask: Tensor) -> Tensor:
    """Reverse each sequence's real tokens, leaving its padding on the right."""
    positions = torch.arange(mask.shape[1], device=x.device)
    return gather_positions(x, torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions))


def window_mask(mask: Tensor, size: int) -> Tensor:
    """Return which windows of `size` tokens lie inside their sequence. The first window always counts."""
    valid = mask[:, size - 1 :]
    return valid | (torch.arange(valid.shape[1], device=mask.device) == 0)


def windows(x: Tensor, mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return each window of `size` tokens as a vector, `[sequences, windows, size × width]`, and a mask."""
    count = x.shape[1] - size + 1
    return torch.cat([x[:, start : start + count] for start in range(size)], -1), window_mask(mask, size)


def hidden_layer(inputs: int, units: int) -> nn.Module:
    """Return a layer of `units` ReLU units, or the identity if `units` is 0."""
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU()) if units else nn.Identity()


def run_recurrence(
    step: Callable[[State, State], tuple[State, Tensor]], state: State, inputs: Sequence[Tensor]
) -> Tensor:
    """Run a recurrent cell over the positions, in a way that can be exported to ONNX.

    Args:
        step: Takes the state and the inputs at one position, and returns the next state and an output.
        state: The initial state.
        inputs: Each is `[sequences, length, ...]`.

    Returns:
        The outputs at all positions, `[sequences, length, ...]`.
    """
    by_position = tuple(x.transpose(0, 1) for x in inputs)
    if torch.compiler.is_exporting():  # A traced loop would fix the length.
        from torch._higher_order_ops.scan import scan

        def step_with_copy(state: State, current: State) -> tuple[State, Tensor]:
            state, output = step(state, current)
            return state, output.clone()  # `scan` refuses an output that is also part of the state.

        initial = tuple(tensor.clone() for tensor in state)
        _, scanned = scan(step_with_copy, initial, tuple(x.contiguous() for x in by_position))
        return scanned.transpose(0, 1)
    outputs = []
    for current in zip(*by_position, strict=True):
        state, output = step(state, current)
        outputs.append(output)
    return torch.stack(outputs, 1)


def shares_input_products(x: Tensor) -> bool:
    """Return whether a network that reads each word many times should step through its LSTM by itself.

    It then multiplies a word by the input weights once. An accelerator or an export does better with a single
    call of the LSTM's own kernel.
    """
    return x.is_cpu and not torch.compiler.is_exporting()


def input_gates(lstm: nn.LSTM, x: Tensor) -> Tensor:
    """Return what the words and the biases add to a one-layer LSTM's gates, `[..., 4 × units]`."""
    weight, *biases = map(lstm.get_parameter, ("weight_ih_l0", "bias_ih_l0", "bias_hh_l0"))
    return nn.functional.linear(x, weight, torch.add(*biases))


def lstm_step(lstm: nn.LSTM, gates: Tensor, state: State = ()) -> State:
    """Return h and c after a step of `lstm`, given the step's `input_gates`. An empty `state` is zeros."""
    if state:
        gates = gates + nn.functional.linear(state[0], lstm.get_parameter("weight_hh_l0"))
    i, f, g, o = gates.chunk(4, -1)
    c = i.sigmoid() * g.tanh()
    if state:
        c = c.addcmul(f.sigmoid(), state[1])
    return o.sigmoid() * c.tanh(), c


class BidirectionalLstm(nn.Module):
    """A forward and a backward LSTM. The backward one starts at each sequence's last real token."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.ahead, self.back = (nn.LSTM(inputs, units, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the forward and the backward states, each `[sequences, length, units]` in reading order."""
        return self.ahead(x)[0], reverse_tokens(self.back(reverse_tokens(x, mask))[0], mask)
