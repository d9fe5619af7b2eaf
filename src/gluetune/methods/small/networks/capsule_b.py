"""Capsule-B (Zhao et al. 2018)."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import windows
from gluetune.methods.small.networks.routing import length, route, squash
from gluetune.methods.small.options import CapsuleOptions
from gluetune.tasks.task import Task

_STRIDE, _WINDOW, _KNEE = 2, 3, 0.5
_PRESENT, _ABSENT, _ABSENT_WEIGHT = 0.9, 0.1, 0.25
#: For numbers and pairs, where no capsule is a class.
_FREE_CAPSULES = 16


class Branch(nn.Module):
    """The last layer's weights are shared by all positions, so a text may have any length."""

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
        runs, inside = (own[:, ::_STRIDE] for own in windows(text.vectors, text.mask, self.span))
        primary = squash(self.primary(self.filters(runs).relu()).unflatten(-1, (-1, self.size)), _KNEE)
        near, inside = windows(primary.flatten(2) * inside[..., None], inside, _WINDOW)
        votes = torch.einsum("lpis,isot->lpoit", near.unflatten(-1, (-1, self.size)), self.local)
        local, _ = route(votes, inside[..., None], knee=_KNEE)
        votes = torch.einsum("lpis,isot->lopit", local, self.final).flatten(2, 3)
        return route(votes, inside[..., None].expand(local.shape[:3]).flatten(1), knee=_KNEE)[0]


class CapsuleB(Network):
    """A class's score is the length of the branches' mean capsule for it, under a margin loss."""

    def __init__(self, options: CapsuleOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.answers = bool(task.classes) and len(task.inputs) == 1
        self.features = len(task.classes) if self.answers else _FREE_CAPSULES
        self.branches = nn.ModuleList(Branch(options, width, span, self.features) for span in options.widths)
        self.shortest = max(options.widths) + _STRIDE * (_WINDOW - 1)

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(max(self.options.widths) - 1)
        return length(torch.stack([branch(text) for branch in self.branches]).mean(0))

    def loss(self, features: Tensor, gold: Tensor) -> Tensor:
        short, long = (_PRESENT - features).relu().square(), (features - _ABSENT).relu().square()
        return torch.where(gold, short, _ABSENT_WEIGHT * long).sum(-1)
