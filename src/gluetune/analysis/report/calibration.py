"""Measures the calibration of a model's confidence. Confidences run from 0 to 1, and scores to 100."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gluetune.analysis.intervals import Interval, clopper_pearson
from gluetune.analysis.report.rows import ScoredRow
from gluetune.tasks.metrics import Floats

_BINS = 10
_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Bin(NamedTuple):
    """One bin of a reliability diagram, with its mean confidence and its accuracy."""

    start: float
    end: float
    n: int
    confidence: float
    accuracy: float
    interval: Interval


class Threshold(NamedTuple):
    """The coverage and accuracy of answering only the rows that have at least this confidence."""

    confidence: float
    n: int
    coverage: float
    accuracy: float
    interval: Interval


@dataclass(frozen=True)
class Calibration:
    """Predicted probabilities, each paired with whether the predicted event happened (1) or not (0)."""

    probabilities: Floats
    outcomes: Floats

    @classmethod
    def of_rows(cls, rows: Sequence[ScoredRow]) -> Self | None:
        """Pair each row's confidence with whether it is right. Return None if a row has no confidence."""
        probabilities = [row.confidence for row in rows]
        if not rows or None in probabilities:
            return None
        return cls(np.array(probabilities, dtype=float), np.array([row.right for row in rows], dtype=float))

    @classmethod
    def of_labels(cls, rows: Sequence[ScoredRow]) -> Self | None:
        """Pair each label's probability in each row with whether it applies, or return None without any."""
        pairs: list[tuple[float, bool]] = []
        for row in rows:
            probabilities, gold = row.answer.probabilities, row.example.label
            if not probabilities or not isinstance(gold, tuple):
                return None
            pairs += ((probability, name in gold) for name, probability in probabilities.items())
        return cls(*np.array(pairs, dtype=float).T) if pairs else None

    def bins(self) -> list[Bin]:
        """Return the non-empty ones of ten equally wide bins of confidence."""
        places = np.clip((self.probabilities * _BINS).astype(int), 0, _BINS - 1)
        bins = []
        for place in np.unique(places).tolist():
            inside = places == place
            edges, confidence = (place / _BINS, (place + 1) / _BINS), float(self.probabilities[inside].mean())
            bins.append(Bin(*edges, int(inside.sum()), confidence, *_accuracy(self.outcomes[inside])))
        return bins

    def calibration_error(self) -> float:
        """Return the ECE: the gap between confidence and accuracy, averaged over the bins by size."""
        gaps = (each.n * abs(100 * each.confidence - each.accuracy) for each in self.bins())
        return sum(gaps) / len(self.probabilities)

    def thresholds(self) -> list[Threshold]:
        """Return coverage and accuracy at round thresholds, skipping any that keep no or the same rows."""
        by_size: dict[int, Threshold] = {}
        for threshold in _THRESHOLDS:
            kept = self.outcomes[self.probabilities >= threshold]
            if n := len(kept):
                by_size.setdefault(n, Threshold(threshold, n, 100 * n / len(self.outcomes), *_accuracy(kept)))
        return list(by_size.values())

    def coverage_curve(self) -> tuple[Floats, Floats]:
        """Return the coverage and the accuracy with each distinct confidence as the threshold."""
        _, ranks, sizes = np.unique(-self.probabilities, return_inverse=True, return_counts=True)
        kept, right = sizes.cumsum(dtype=float), np.bincount(ranks, self.outcomes).cumsum(dtype=float)
        return 100 * kept / len(self.probabilities), 100 * right / kept


def _accuracy(outcomes: Floats) -> tuple[float, Interval]:
    """Return the percentage of outcomes that are 1, and its exact 95% interval."""
    return 100 * float(outcomes.mean()), clopper_pearson(int(outcomes.sum()), len(outcomes))
