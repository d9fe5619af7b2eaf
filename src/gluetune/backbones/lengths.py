"""Lines of similar length, so that little of a padded block is padding."""

import numpy as np
import torch
from numpy.typing import NDArray

from gluetune.core.batch import Indices

#: The share of its group's longest line that each line reaches, where padding costs as much as text.
TIGHT = 0.75
_FREE_PADDING = 8


def similar_lengths(lengths: Indices, device: torch.device, shortest_share: float = TIGHT) -> list[Indices]:
    """Indices into `lengths`, in groups, longest first."""
    if device.type != "cpu":  # An accelerator pays more for another launch than for padding.
        shortest_share = 0.0
    groups = []
    rest = np.argsort(-lengths, kind="stable")
    while len(rest):
        longest = lengths[rest[0]]
        size = np.count_nonzero(lengths[rest] >= min(shortest_share * longest, longest - _FREE_PADDING))
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def equal_lengths(lengths: Indices) -> list[Indices]:
    return [np.flatnonzero(lengths == length) for length in np.unique(lengths)]


def grid(
    starts: Indices, lengths: Indices, *, left: bool = False, width: int = 0
) -> tuple[Indices, NDArray[np.bool_]]:
    """Lay spans of flat tokens out as rows: each cell's token, and which cells are real.

    Padding repeats the row's own first token, since masking would not stop another row's NaN.
    """
    width = max(width, lengths.max())
    offsets = np.arange(width) - (width - lengths)[:, None] * left
    real = (offsets >= 0) & (offsets < lengths[:, None])
    return starts[:, None] + offsets * real, real
