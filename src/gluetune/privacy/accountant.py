"""ε from noise and noise from ε, for Poisson-sampled Gaussian steps, by Opacus' accountants."""

import math
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gluetune.errors import UsageError

_LEAST_NOISE, _MOST_NOISE = 0.1, 1e4
# Past this, PRV's grid takes gigabytes, and the guarantee means too little for its looseness to matter.
_LARGEST_PRV_EPSILON = 100.0
_ORDERS = np.concatenate([np.arange(11, 110) / 10, np.arange(11, 64), 2.0 ** np.arange(6, 11)])


class Event(NamedTuple):
    noise_multiplier: float
    sample_rate: float
    steps: int


class Spent(NamedTuple):
    epsilon: float
    accountant: Literal["prv", "rdp"]


@cache
def spent(events: tuple[Event, ...], delta: float) -> Spent:
    """An upper bound, by privacy random variables or, where they fail or say more, Rényi divergence."""
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [event for event in events if event.steps]
    if not accountant.history:
        return Spent(0.0, "prv")
    bound = Spent(renyi_epsilon(renyi(events), delta), "rdp")
    if bound.epsilon > _LARGEST_PRV_EPSILON:
        return bound
    try:
        with warnings.catch_warnings(action="ignore"):
            tight = Spent(float(accountant.get_epsilon(delta)), "prv")
    except (RuntimeError, ValueError):
        return bound
    return tight if 0 <= tight.epsilon <= bound.epsilon else bound


def renyi(events: Iterable[Event]) -> NDArray[np.float64]:
    """The Rényi divergence at each of a fixed set of orders."""
    return sum((steps * _renyi_step(noise, rate) for noise, rate, steps in events), np.zeros(len(_ORDERS)))


@cache
def _renyi_step(noise: float, rate: float) -> NDArray[np.float64]:
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS.tolist()))


def renyi_epsilon(divergences: NDArray[np.float64], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):
        return max(0.0, float(get_privacy_spent(orders=_ORDERS, rdp=divergences, delta=delta)[0]))


@cache
def calibrate(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """The least noise multiplier, to within 0.2%, at which `steps` spend no more than `epsilon`."""
    from scipy.optimize import brentq

    enough = []

    def excess(log_noise: float) -> float:
        found = spent((Event(noise := math.exp(log_noise), sample_rate, steps),), delta).epsilon
        if found <= epsilon:
            enough.append(noise)
        return math.log(max(found, 1e-9) / epsilon)

    # Outwards from 1, since the accountant is slowest where the noise is least.
    upwards = excess(near := 0.0) > 0
    stride, edge = (math.log(2), math.log(_MOST_NOISE)) if upwards else (-0.3, math.log(_LEAST_NOISE))
    while abs(near) < abs(edge):
        if (excess(near + stride) > 0) != upwards:
            brentq(excess, near, near + stride, xtol=2e-3)
            break
        near += stride
    if not enough:
        raise UsageError(
            "impossible_budget",
            f"No noise keeps {steps:,} steps within --epsilon {epsilon:g} at δ = {delta:g}. "
            "Raise --epsilon, or take fewer steps.",
        )
    return min(enough)
