"""ε from noise and noise from ε, for Poisson-sampled Gaussian steps, by Opacus' accountants."""

import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gluetune.errors import UsageError

_LEAST_NOISE, _MOST_NOISE = 0.1, 1e4
# Past this, the guarantee means too little for its looseness to matter.
_LARGEST_PRV_EPSILON = 100.0
# Past this, PRV takes gigabytes, as it would for a long ledger of unlike runs.
_MOST_PRV_VALUES = 1e8
_ORDERS = np.concatenate([np.arange(11, 110) / 10, np.arange(11, 64), 2.0 ** np.arange(6, 11)])


class Event(NamedTuple):
    noise_multiplier: float
    sample_rate: float
    steps: int


class Spent(NamedTuple):
    epsilon: float
    accountant: Literal["prv", "rdp"]


@cache
def _accountants() -> ModuleType:
    """Opacus brings torch, so it is imported late.

    It also calls `logging.basicConfig`, which would void the caller's own call unless a handler stops it.
    """
    logging.root.addHandler(stop := logging.NullHandler())
    try:
        return import_module("opacus.accountants")
    finally:
        logging.root.removeHandler(stop)


@cache
def spent(events: tuple[Event, ...], delta: float) -> Spent:
    """An upper bound, by privacy random variables or, where they fail or say more, Rényi divergence."""
    if not (history := [event for event in events if event.steps]):
        return Spent(0.0, "prv")
    bound = Spent(renyi_epsilon(renyi(events), delta), "rdp")
    if bound.epsilon > _LARGEST_PRV_EPSILON or _prv_values(history, bound.epsilon) > _MOST_PRV_VALUES:
        return bound
    accountant = _accountants().PRVAccountant()
    accountant.load_state_dict({"history": history, "mechanism": "prv"})
    try:
        with warnings.catch_warnings(action="ignore"):
            tight = Spent(float(accountant.get_epsilon(delta)), "prv")
    except (RuntimeError, ValueError):
        return bound
    return tight if 0 <= tight.epsilon <= bound.epsilon else bound


def _prv_values(history: Sequence[Event], epsilon: float) -> float:
    """About how many Opacus would hold: for each event, a grid to ±(ε + 3) with a mesh of 0.003 / √steps."""
    return len(history) * 2 * (epsilon + 3) * math.sqrt(sum(event.steps for event in history)) / 0.003


def renyi(events: Iterable[Event]) -> NDArray[np.float64]:
    """The Rényi divergence at each of a fixed set of orders."""
    return sum((steps * _renyi_step(noise, rate) for noise, rate, steps in events), np.zeros(len(_ORDERS)))


@cache
def _renyi_step(noise: float, rate: float) -> NDArray[np.float64]:
    return np.asarray(
        _accountants().analysis.rdp.compute_rdp(
            q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS.tolist()
        )
    )


def renyi_epsilon(divergences: NDArray[np.float64], delta: float) -> float:
    with warnings.catch_warnings(action="ignore"):
        epsilon, _ = _accountants().analysis.rdp.get_privacy_spent(
            orders=_ORDERS, rdp=divergences, delta=delta
        )
    return max(0.0, float(epsilon))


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
