"""How a mixture of experts routed its tokens, from the log's steps and the run's findings."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

_MOST_STRETCHES = 60


class Routed(BaseModel):
    """One layer in one step."""

    tokens: int
    #: Per expert, how many of them it took.
    load: list[int]
    added: list[int] = []
    removed: list[int] = []


class Survey(BaseModel):
    """One layer of the saved model, on a sample of the training rows."""

    live: list[int]
    #: Per expert, its share of the tokens and of the routing weight.
    load: list[float]
    weight: list[float]

    @model_validator(mode="after")
    def _covers_the_live_experts(self) -> Self:
        if max(self.live, default=0) >= min(len(self.load), len(self.weight)):
            raise ValueError("a live expert has no share")
        return self


class Stretches(NamedTuple):
    """Neighbouring steps taken together."""

    #: [stretches + 1], the steps between which they lie.
    edges: list[int]
    #: [experts, stretches], the share of the tokens that each expert took.
    load: NDArray[np.float64]

    @classmethod
    def of(cls, steps: Mapping[int, Routed]) -> Self:
        parts = [part.tolist() for part in np.array_split(list(steps), min(len(steps), _MOST_STRETCHES))]
        load = [
            np.sum([steps[step].load for step in part], axis=0) / sum(steps[step].tokens for step in part)
            for part in parts
        ]
        return cls([0, *(part[-1] for part in parts)], np.array(load).T)


def changes(steps: Mapping[int, Routed]) -> dict[int, Routed]:
    return {step: own for step, own in steps.items() if own.added or own.removed}
