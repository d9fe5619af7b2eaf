"""What a router is: tokens in, a weight for each expert out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock

#: Sums over tokens, by name. Beside a router's own there are always `tokens`, their count, and per expert
#: `load`, the tokens sent to it, and `weight`, the sum of their weights.
Totals = Mapping[str, Tensor]


class Routing(NamedTuple):
    #: [n, slots]. An expert computes only the tokens whose weight for it is not zero.
    weights: Tensor
    totals: Totals = MappingProxyType({})


class Changes(NamedTuple):
    """The slots that a step switched on and off."""

    added: Sequence[int] = ()
    removed: Sequence[int] = ()


class Router(nn.Module):
    """`forward` sees some of a batch's real tokens, perhaps none, in fp32, and may see them again.

    So in training it changes no state. What it needs to know of the whole batch it returns as totals,
    which come back added up in `loss` and `after`. Persistent buffers are saved with the run, and the
    others with checkpoints.
    """

    def __init__(self, options: Any, width: int) -> None:
        super().__init__()
        self.options = options

    def forward(self, x: Tensor) -> Routing:
        raise NotImplementedError

    def loss(self, totals: Totals) -> Tensor | float:
        """The auxiliary loss, from the totals of one pass."""
        return 0.0

    def after(self, totals: Totals, clock: Clock, forget: Callable[[nn.Parameter], None]) -> Changes | None:
        """Runs after each step, with the totals of all its micro-batches and processes."""
        return None

    def predicting(self) -> AbstractContextManager[None]:
        """Surrounds the passes over one set of rows."""
        return nullcontext()

    def live_slots(self) -> list[int]:
        return list(range(self.options.slots))


def top_k(logits: Tensor, k: int) -> Tensor:
    """The k largest probabilities, rescaled to sum to 1. A lone one stays as it is, or it could not learn."""
    kept, chosen = logits.softmax(-1).topk(k)
    return torch.zeros_like(logits).scatter(-1, chosen, kept / kept.sum(-1, keepdim=True) if k > 1 else kept)
