"""How far a model's confidence can be trusted. Confidences run from 0 to 1, and scores to 100."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gluetune.analysis.intervals import Interval, clopper_pearson
from gluetune.analysis.report.rows import Row
from gluetune.tasks.metrics import Floats

_BINS = 10
_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Bin(NamedTuple):
    start: float
    end: float
    n: int
    confidence: float
    accuracy: float
    interval: Interval


class Threshold(NamedTuple):
    """What comes of answering only the rows with at least this confidence."""

    confidence: float
    n: int
    coverage: float
    accuracy: float
    interval: Interval


@dataclass(frozen=True)
class Claims:
    """Stated probabilities, and for each whether it came true (1) or not (0)."""

    stated: Floats
    true: Floats

    @classmethod
    def about_rows(cls, rows: Sequence[Row]) -> Self | None:
        """That each row's answer is right. None unless every row has a confidence."""
        stated = [row.confidence for row in rows]
        if not rows or None in stated:
            return None
        return cls(np.array(stated, dtype=float), np.array([row.right for row in rows], dtype=float))

    @classmethod
    def about_labels(cls, rows: Sequence[Row]) -> Self | None:
        """That each of several labels applies to each row. None unless every row has probabilities."""
        claims: list[tuple[float, bool]] = []
        for row in rows:
            probabilities, gold = row.answer.probabilities, row.example.label
            if not probabilities or not isinstance(gold, tuple):
                return None
            claims += ((probability, name in gold) for name, probability in probabilities.items())
        return cls(*np.array(claims, dtype=float).T) if claims else None

    def bins(self) -> list[Bin]:
        """Of equal width, without the empty ones."""
        places = np.clip((self.stated * _BINS).astype(int), 0, _BINS - 1)
        bins = []
        for place in np.unique(places).tolist():
            inside = places == place
            edges, stated = (place / _BINS, (place + 1) / _BINS), self.stated[inside]
            bins.append(Bin(*edges, len(stated), float(stated.mean()), *_accuracy(self.true[inside])))
        return bins

    def calibration_error(self) -> float:
        """ECE: the gap between confidence and accuracy, averaged over the bins by their size."""
        gaps = (each.n * abs(100 * each.confidence - each.accuracy) for each in self.bins())
        return sum(gaps) / len(self.stated)

    def thresholds(self) -> list[Threshold]:
        """At round confidences, without those that keep no rows or the same rows as the one before."""
        by_size: dict[int, Threshold] = {}
        for least in _THRESHOLDS:
            kept = self.true[self.stated >= least]
            if n := len(kept):
                by_size.setdefault(n, Threshold(least, n, 100 * n / len(self.true), *_accuracy(kept)))
        return list(by_size.values())

    def coverage_curve(self) -> tuple[Floats, Floats]:
        """Coverage and accuracy at each distinct confidence; no threshold can part rows that tie."""
        _, ranks, sizes = np.unique(-self.stated, return_inverse=True, return_counts=True)
        kept, right = sizes.cumsum(dtype=float), np.bincount(ranks, self.true).cumsum(dtype=float)
        return 100 * kept / len(self.stated), 100 * right / kept


def _accuracy(true: Floats) -> tuple[float, Interval]:
    return 100 * float(true.mean()), clopper_pearson(int(true.sum()), len(true))
