"""Regression metrics: errors and correlations. The first of their sums is always the count of rows."""

import numpy as np
from scipy.sparse import csr_array

from gluetune.tasks.metrics.answers import Answers, Floats, Tally

_LEAST_SPREAD = 1e-100


def errors(answers: Answers) -> Tally:
    """Tally each row's absolute and squared error."""
    gold, predicted = _values(answers)
    return _tally(abs(predicted - gold), (predicted - gold) ** 2)


def mae(sums: Floats) -> Floats:
    """Return the mean absolute error, in the label's unit."""
    absolute, _ = _means(sums)
    return absolute


def rmse(sums: Floats) -> Floats:
    """Return the root mean squared error, in the label's unit."""
    _, squared = _means(sums)
    return np.sqrt(squared)


def moments(answers: Answers) -> Tally:
    """Tally the first and second moments of the labels and predictions, for Pearson's correlation."""
    # Centring keeps large values from cancelling, and the median leaves a constant exactly zero.
    x, y = (values - np.median(values) for values in _values(answers))
    return _tally(x, y, x * x, y * y, x * y)


def pearson(sums: Floats) -> Floats:
    """Return Pearson's correlation times 100, or NaN if either side is constant."""
    x, y, xx, yy, xy = _means(sums)
    spread = np.sqrt((xx - x * x) * (yy - y * y))
    # Squares of values near 1e-200 are 0, and clipping the infinite ratio would give them a perfect score.
    return 100 * np.clip((xy - x * y) / np.where(spread > _LEAST_SPREAD, spread, np.nan), -1, 1)


def rank_influences(answers: Answers) -> Tally:
    """Tally Spearman's ρ, and each row's influence: how fast atanh ρ moves with the row's weight.

    Reweighting rows changes their ranks, so ρ is no function of sums. Its first-order expansion is one, and
    it saves ranking every resample afresh. A row acts directly, as in Pearson's r, and by raising the ranks
    of all the rows above it.
    """
    x, y = _values(answers)
    ones = np.ones(len(x))
    if not np.isfinite([x, y]).all():
        return _tally(ones * np.nan, ones)
    x_ranks, y_ranks = (_ranks(values, ones) - len(x) / 2 for values in (x, y))
    rho = np.clip(x_ranks @ y_ranks / np.sqrt((x_ranks @ x_ranks) * (y_ranks @ y_ranks)), -1, 1)
    a, b = x_ranks / x_ranks.std(), y_ranks / y_ranks.std()
    direct = a * b - rho * (a * a + b * b) / 2
    through_ranks = _ranks(x, rho * a - b) / x_ranks.std() + _ranks(y, rho * b - a) / y_ranks.std()
    return _tally(ones * rho, (direct + through_ranks) / (1 - rho**2) if abs(rho) < 1 else ones * 0)


def spearman(sums: Floats) -> Floats:
    """Return Spearman's correlation times 100: exact for equal row weights, and to first order otherwise."""
    rho, shift = _means(sums)
    return 100 * np.tanh(np.arctanh(np.clip(rho, -1, 1)) + shift)


def _ranks(values: Floats, weights: Floats) -> Floats:
    """Return weighted mid-ranks: the weight below each value, plus half the weight tied with it."""
    _, level = np.unique(values, return_inverse=True)
    tied = np.bincount(level, weights)
    return (np.cumsum(tied) - tied / 2)[level]


def _values(answers: Answers) -> tuple[Floats, Floats]:
    return np.array(answers.gold, dtype=float), np.array(answers.predicted, dtype=float)


def _tally(*columns: Floats) -> Tally:
    return Tally(csr_array(np.column_stack([np.ones(len(columns[0])), *columns])))


def _means(sums: Floats) -> Floats:
    """Divide the sums by the row count, and move their axis first so that they can be unpacked."""
    return np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
