"""Noticing that a plug-in keeps state which it does not put in checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.interfaces import Part, Step
from gluetune.core.model import Model

_DEEPEST = 6


class StateWatch:
    """Watches the attributes of the plug-in steps and parts that do not define `state()`."""

    def __init__(self, pieces: Mapping[str, Step | Part]) -> None:
        self._pieces = {
            name: piece for name, piece in pieces.items() if type(piece).state in (Step.state, Part.state)
        }
        self._initial = {name: list(_signature(vars(piece))) for name, piece in self._pieces.items()}

    def changed(self) -> list[str]:
        """Return the names of those whose attributes have changed since they were built."""
        return [
            name
            for name, piece in self._pieces.items()
            if list(_signature(vars(piece))) != self._initial[name]
        ]


def _signature(value: Any, depth: int = 0) -> Iterator[object]:
    """Yield values that change whenever `value` does, leaving out the weights, which are saved anyway."""
    if isinstance(value, Model | nn.Parameter) or depth > _DEEPEST:
        return
    if isinstance(value, Tensor):
        yield id(value), value._version
    elif isinstance(value, np.ndarray):
        yield hash(value.tobytes())
    elif isinstance(value, torch.Generator):
        yield hash(value.get_state().numpy().tobytes())
    elif isinstance(value, np.random.Generator):
        yield repr(value.bit_generator.state)
    elif isinstance(value, str | int | float | None):
        yield value
    elif isinstance(value, Mapping):
        # A module's buffers are saved with its weights, and its mode is set for each pass.
        kept = [
            item
            for key, item in value.items()
            if not (isinstance(key, str) and key in ("_buffers", "training"))
        ]
        yield from _signature(kept, depth)
    elif isinstance(value, Sequence | set):
        yield len(value)
        for item in value:
            yield from _signature(item, depth + 1)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _signature(vars(value), depth + 1)
