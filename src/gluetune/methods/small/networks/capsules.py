"""Dynamic routing between capsules (Sabour et al. 2017), and the two text networks that use it.

Given each input i's vote û_ij for each output capsule j, and b = 0, routing repeats three times:

    c = softmax(b)
    v_j = squash(Σ_i c_ij·û_ij)
    b_ij ← b_ij + û_ij·v_j
"""

import torch
from torch import Tensor, nn

from gluetune.core.interfaces import ABSENT
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import BidirectionalLstm, hidden_layer, windows
from gluetune.methods.small.options import CapsuleOptions, DrAggOptions
from gluetune.tasks.task import Task

_ITERATIONS, _EPSILON = 3, 1e-8
_STRIDE, _WINDOW, _KNEE = 2, 3, 0.5
_UPPER_MARGIN, _LOWER_MARGIN, _WRONG_CLASS_WEIGHT = 0.9, 0.1, 0.25
#: The number of output capsules in regression and pair tasks, where they do not stand for classes.
_FREE_CAPSULES = 16


def capsule_length(x: Tensor) -> Tensor:
    return (x.square().sum(-1) + _EPSILON).sqrt()


def squash(x: Tensor, knee: float = 1.0) -> Tensor:
    """Shrink each capsule to a length below 1, keeping its direction: `x·‖x‖ / (knee + ‖x‖²)`."""
    size = capsule_length(x)[..., None]
    return x * (size / (knee + size.square()))


def route(votes: Tensor, mask: Tensor, *, reverse: bool = False, knee: float = 1.0) -> tuple[Tensor, Tensor]:
    """Combine votes into output capsules by dynamic routing.

    Args:
        votes: `[..., outputs, inputs, size]`.
        mask: Which inputs are real, `[..., inputs]`.
        reverse: Normalise the couplings over the real inputs, and not over the outputs.
        knee: The constant in `squash`.

    Returns:
        The capsules, `[..., outputs, size]`, and the couplings c, `[..., outputs, inputs]`.
    """
    votes = votes.contiguous()
    agreement, real = torch.zeros_like(votes[..., 0]), mask[..., None, :]
    for remaining in reversed(range(_ITERATIONS)):
        if reverse:
            couplings = agreement.masked_fill(~real, ABSENT).softmax(-1)
        else:
            couplings = agreement.softmax(-2) * real
        capsules = squash((couplings[..., None, :] @ votes)[..., 0, :], knee)
        if remaining:
            agreement = agreement + (votes @ capsules[..., None])[..., 0]
    return capsules, couplings


class DrAgg(Network):
    """DR-AGG (Gong et al. 2018), which pools a BiLSTM's states by routing them to a few capsules."""

    def __init__(self, options: DrAggOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        size, joined = 2 * options.units, 2 * options.units * options.capsules
        self.lstm, self.votes = BidirectionalLstm(width, options.units), nn.Linear(size, joined)
        self.hidden, self.features = hidden_layer(joined, options.hidden), options.hidden or joined

    def forward(self, text: Text) -> Tensor:
        votes = self.votes(torch.cat(self.lstm(text.vectors, text.mask), -1)).tanh()
        by_capsule = votes.unflatten(-1, (self.options.capsules, -1)).transpose(1, 2)
        capsules, _ = route(by_capsule, text.mask, reverse=self.options.routing == "reverse")
        return self.hidden(capsules.flatten(1))


class Branch(nn.Module):
    """One branch of Capsule-B: n-gram filters, then primary, convolutional and output capsules.

    The last layer's weights are shared by all positions, so a text may have any length.
    """

    def __init__(self, options: CapsuleOptions, width: int, span: int, outputs: int) -> None:
        super().__init__()
        count, size = options.capsules, options.size
        self.span, self.size = span, size
        self.filters = nn.Linear(span * width, options.filters)
        self.primary = nn.Linear(options.filters, count * size)
        # Squashing squares a short capsule's length. From smaller weights, the biases would first have to
        # lengthen every capsule alike, and training would stall there.
        self.local = nn.Parameter(torch.randn(_WINDOW * count, size, count, size) * (count / size) ** 0.5)
        self.final = nn.Parameter(torch.randn(count, size, outputs, size) / (count * size) ** 0.5)

    def forward(self, text: Text) -> Tensor:
        spans, valid = (tensor[:, ::_STRIDE] for tensor in windows(text.vectors, text.mask, self.span))
        primary = squash(self.primary(self.filters(spans).relu()).unflatten(-1, (-1, self.size)), _KNEE)
        near, valid = windows(primary.flatten(2) * valid[..., None], valid, _WINDOW)
        votes = torch.einsum("lpis,isot->lpoit", near.unflatten(-1, (-1, self.size)), self.local)
        local, _ = route(votes, valid[..., None], knee=_KNEE)
        votes = torch.einsum("lpis,isot->lopit", local, self.final).flatten(2, 3)
        return route(votes, valid[..., None].expand(local.shape[:3]).flatten(1), knee=_KNEE)[0]


class CapsuleB(Network):
    """Capsule-B (Zhao et al. 2018), which averages the output capsules of branches with different widths.

    There is one output capsule per class, and its length is the class's score.
    """

    def __init__(self, options: CapsuleOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.outputs_scores = bool(task.classes) and len(task.inputs) == 1
        self.features = len(task.classes) if self.outputs_scores else _FREE_CAPSULES
        self.branches = nn.ModuleList(Branch(options, width, span, self.features) for span in options.widths)
        self.shortest = max(options.widths) + _STRIDE * (_WINDOW - 1)

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(max(self.options.widths) - 1)
        return capsule_length(torch.stack([branch(text) for branch in self.branches]).mean(0))

    def loss(self, features: Tensor, gold: Tensor) -> Tensor:
        """Return the margin loss, which pushes the true class's length over 0.9 and the others under 0.1."""
        too_short = (_UPPER_MARGIN - features).relu().square()
        too_long = (features - _LOWER_MARGIN).relu().square()
        return torch.where(gold, too_short, _WRONG_CLASS_WEIGHT * too_long).sum(-1)
