"""The supervised contrastive loss, SupCon (Khosla et al. 2020), which DualCL and LM-CPPF both use."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gluetune.core.interfaces import ABSENT


def supcon_loss(anchors: Tensor, candidates: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return each anchor's loss, which is low when it is nearest to the candidates of its class.

    The loss of anchor i is `−mean_p ln softmax_{j≠i}(a_i·c_j / τ)[p]` on unit vectors, where p runs over the
    other examples with i's label.

    Args:
        anchors: `[examples, width]`.
        candidates: `[examples, width]`, which may be the anchors themselves.
        labels: The class of each example, `[examples]`.
        temperature: τ.

    Returns:
        `[examples]`. An anchor that is the only one of its class gets 0.
    """
    others = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    similarities = normalize(anchors) @ normalize(candidates).T / temperature
    log_probs = similarities.masked_fill(~others, ABSENT).log_softmax(-1)
    positives = (labels[:, None] == labels) & others
    return -(log_probs * positives).sum(-1) / positives.sum(-1).clamp(min=1)
