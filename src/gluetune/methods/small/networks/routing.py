"""Dynamic routing between capsules (Sabour et al. 2017)."""

import torch
from torch import Tensor

from gluetune.core.interfaces import ABSENT

_ITERATIONS, _TINY = 3, 1e-8


def length(x: Tensor) -> Tensor:
    return (x.square().sum(-1) + _TINY).sqrt()


def squash(x: Tensor, knee: float = 1.0) -> Tensor:
    size = length(x)[..., None]
    return x * (size / (knee + size.square()))


def route(votes: Tensor, mask: Tensor, *, reverse: bool = False, knee: float = 1.0) -> tuple[Tensor, Tensor]:
    """From `[..., outputs, inputs, size]` votes, the capsules and their couplings `[..., outputs, inputs]`.

    Those sum to 1 over the outputs or, in `reverse`, over the inputs that `[..., inputs]` marks.
    """
    votes = votes.contiguous()
    agreement, real = torch.zeros_like(votes[..., 0]), mask[..., None, :]
    for left in reversed(range(_ITERATIONS)):
        couplings = (
            agreement.masked_fill(~real, ABSENT).softmax(-1) if reverse else agreement.softmax(-2) * real
        )
        capsules = squash((couplings[..., None, :] @ votes)[..., 0, :], knee)
        if left:
            agreement = agreement + (votes @ capsules[..., None])[..., 0]
    return capsules, couplings
