"""The supervised contrastive loss (Khosla et al. 2020)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gluetune.core.interfaces import ABSENT


def contrast(anchors: Tensor, candidates: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """[n], `−mean_p ln softmax_{j≠i}(a_i·c_j / τ)[p]` on unit vectors, over the others p with i's label.

    An anchor with no such other gets 0.
    """
    others = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    likeness = normalize(anchors) @ normalize(candidates).T / temperature
    chances = likeness.masked_fill(~others, ABSENT).log_softmax(-1)
    positives = (labels[:, None] == labels) & others
    return -(chances * positives).sum(-1) / positives.sum(-1).clamp(min=1)
