"""Group sequences by length and lay them out in padded blocks, with as little padding as possible."""

import numpy as np
import torch
from numpy.typing import NDArray

from gluetune.core.batch import Indices

#: Where padding costs as much as text, each sequence is at least this fraction of its group's longest.
MIN_LENGTH_RATIO = 0.75
_FREE_PADDING = 8
_SMALLEST_UNIT = 4

Grid = tuple[Indices, NDArray[np.bool_]]


def similar_lengths(
    lengths: Indices, device: torch.device, min_length_ratio: float = MIN_LENGTH_RATIO
) -> list[Indices]:
    """Group sequences of similar length, and return each group's indices into `lengths`, longest first."""
    if device.type != "cpu":  # On an accelerator, another kernel launch costs more than padding.
        min_length_ratio = 0.0
    groups = []
    rest = np.argsort(-lengths, kind="stable")
    while len(rest):
        longest = lengths[rest[0]]
        size = np.count_nonzero(lengths[rest] >= min(min_length_ratio * longest, longest - _FREE_PADDING))
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def round_up(size: int) -> int:
    """Round `size` up by under a quarter, to one of four sizes in each doubling, so that shapes repeat."""
    unit = max(_SMALLEST_UNIT, 2 ** (size.bit_length() - 3))
    return -(-size // unit) * unit


def equal_lengths(lengths: Indices) -> list[Indices]:
    """Group sequences of exactly equal length, and return each group's indices into `lengths`."""
    return [np.flatnonzero(lengths == length) for length in np.unique(lengths)]


def grid(starts: Indices, lengths: Indices, *, left: bool = False, width: int = 0) -> Grid:
    """Lay spans of flat tokens out as the rows of a padded block.

    Args:
        starts: `[S]`, the index of each span's first token.
        lengths: `[S]`, the length of each span.
        left: Whether to pad on the left.
        width: The least width of the block.

    Returns:
        Each cell's token index and whether the cell is real, both `[S, width]`. Padding repeats its row's
        first token, since masking would not stop a NaN from another row.
    """
    width = max(width, lengths.max())
    offsets = np.arange(width) - (width - lengths)[:, None] * left
    real = (offsets >= 0) & (offsets < lengths[:, None])
    return starts[:, None] + offsets * real, real
