"""Which example each row belongs to, for whoever watches a pass's operations from outside its modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gluetune.core.batch import Indices

_owners: ContextVar[Indices | None] = ContextVar("owners", default=None)


@contextmanager
def owned_by(owners: Indices | None) -> Iterator[None]:
    """`owners` is shaped like the leading axes of what the code inside computes on, or is None if unknown."""
    token = _owners.set(owners)
    try:
        yield
    finally:
        _owners.reset(token)


def hand_over(owners: Indices | None) -> None:
    """Other owners for the rest of the enclosing `owned_by`."""
    _owners.set(owners)


def owners_of(rows: tuple[int, ...]) -> Indices | None:
    """The example of each row of a tensor whose leading axes are `rows`, flattened. None if in doubt."""
    owners = _owners.get()
    if owners is None:
        return None
    if owners.shape in (rows, (1, *rows)) or rows == (*owners.shape, 1):
        return owners.ravel()
    padded = len(rows) == 2 and owners.shape == (rows[0], 1)
    return np.repeat(owners, rows[1]) if padded else None
