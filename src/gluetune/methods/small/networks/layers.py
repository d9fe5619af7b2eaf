"""What several networks are built from. `mask` is always `[lines, length]`, and true at real tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT

State = tuple[Tensor, ...]


def maximum(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask[..., None], ABSENT).amax(1)


def mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def attended(x: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """The mean of `x` under the softmax of `[lines, length, 1]` scores."""
    return (x * scores.masked_fill(~mask[..., None], ABSENT).softmax(1)).sum(1)


def at(x: Tensor, places: Tensor) -> Tensor:
    """`x[line, places[line]]`, for `[lines, count]` places."""
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[-1]))


def last(x: Tensor, mask: Tensor) -> Tensor:
    return at(x, mask.sum(1, keepdim=True) - 1)[:, 0]


def backwards(x: Tensor, mask: Tensor) -> Tensor:
    """Each line reversed, with its padding still on the right."""
    places = torch.arange(mask.shape[1], device=x.device)
    return at(x, torch.where(mask, mask.sum(1, keepdim=True) - 1 - places, places))


def whole_windows(mask: Tensor, size: int) -> Tensor:
    """Which runs of `size` tokens lie inside their line. A shorter line has just its first."""
    inside = mask[:, size - 1 :]
    return inside | (torch.arange(inside.shape[1], device=mask.device) == 0)


def windows(x: Tensor, mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each run of `size` vectors side by side, and which of the runs count."""
    count = x.shape[1] - size + 1
    return torch.cat([x[:, start : start + count] for start in range(size)], -1), whole_windows(mask, size)


def hidden_layer(inputs: int, units: int) -> nn.Module:
    """ReLU units or, with none, nothing."""
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU()) if units else nn.Identity()


def recur(
    step: Callable[[State, State], tuple[State, Tensor]], state: State, inputs: Sequence[Tensor]
) -> Tensor:
    """`step(state, inputs at one position)` gives the next state and an output. Returns the outputs."""
    by_position = tuple(x.transpose(0, 1) for x in inputs)
    if torch.compiler.is_exporting():  # A traced loop would fix the length.
        from torch._higher_order_ops.scan import scan

        def apart(state: State, now: State) -> tuple[State, Tensor]:
            state, output = step(state, now)
            return state, output.clone()

        first = tuple(own.clone() for own in state)
        _, scanned = scan(apart, first, tuple(x.contiguous() for x in by_position))
        return scanned.transpose(0, 1)
    outputs = []
    for now in zip(*by_position, strict=True):
        state, output = step(state, now)
        outputs.append(output)
    return torch.stack(outputs, 1)


class BothWays(nn.Module):
    """Two LSTMs, of which the second starts at each line's own end."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.ahead, self.back = (nn.LSTM(inputs, units, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.ahead(x)[0], backwards(self.back(backwards(x, mask))[0], mask)
