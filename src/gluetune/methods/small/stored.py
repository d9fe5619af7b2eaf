"""Text among a run's weights, so that the run needs no other file."""

import torch
from torch import Tensor


def as_tensor(text: str = "") -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def as_text(stored: Tensor) -> str:
    return stored.cpu().numpy().tobytes().decode()
