"""The base class of routers, which weigh the experts for each token."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock

#: Sums over tokens, by name. To those that a router returns, the layer adds `tokens`, their count, and for
#: each expert `load`, the number of tokens sent to it, and `weight`, the sum of their weights.
Totals = Mapping[str, Tensor]


class Routing(NamedTuple):
    """A router's result: each token's weight for each expert, and any sums that its loss needs."""

    #: [n, slots]. An expert computes only the tokens whose weight for it is not zero.
    weights: Tensor
    totals: Totals = MappingProxyType({})


class Changes(NamedTuple):
    """The indices of the experts that a router added and removed after a step."""

    added: Sequence[int] = ()
    removed: Sequence[int] = ()


class Router(nn.Module):
    """Chooses and weighs the experts for each token. A subclass implements `forward`.

    In training, `forward` must change no state, because it may see the same tokens again. What it needs to
    know of the whole batch it returns as totals, which come back summed in `loss` and `after`. Persistent
    buffers are saved with the run, and the others with checkpoints.
    """

    def __init__(self, options: Any, width: int) -> None:
        """Keep the method's `options`. A subclass makes its weights for tokens of size `width`."""
        super().__init__()
        self.options = options

    def forward(self, x: Tensor) -> Routing:
        """Route tokens to experts.

        Args:
            x: Some of a batch's tokens, without padding, as `[n, width]` in fp32. `n` may be 0.

        Returns:
            The weights, `[n, options.slots]`, and any totals over these tokens.
        """
        raise NotImplementedError

    def loss(self, totals: Totals) -> Tensor | float:
        """Return the scalar auxiliary loss, such as for load balancing, from the `totals` of one pass."""
        return 0.0

    def after(self, totals: Totals, clock: Clock, forget: Callable[[nn.Parameter], None]) -> Changes | None:
        """Update the router's state after an optimiser step.

        Args:
            totals: The sums over all the step's micro-batches and processes.
            clock: The step that was just made.
            forget: Clears the optimiser's state for a parameter that the router has reset.

        Returns:
            The experts that it added or removed, or None.
        """
        return None

    def predicting(self) -> AbstractContextManager[None]:
        """Return a context that surrounds the prediction of one set of rows, for test-time adaptation."""
        return nullcontext()

    def live_slots(self) -> list[int]:
        """Return the indices of the experts that can be routed to."""
        return list(range(self.options.slots))


def top_k(logits: Tensor, k: int) -> Tensor:
    """Return routing weights that keep each token's `k` likeliest experts, and are zero for the others.

    Args:
        logits: The router's scores, `[n, experts]`.
        k: How many experts to keep.

    Returns:
        `[n, experts]`. A row sums to 1, unless `k` is 1: a constant weight of 1 would have no gradient.
    """
    kept, chosen = logits.softmax(-1).topk(k)
    return torch.zeros_like(logits).scatter(-1, chosen, kept / kept.sum(-1, keepdim=True) if k > 1 else kept)
