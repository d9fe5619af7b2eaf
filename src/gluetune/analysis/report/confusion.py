"""Computes the confusion matrix, and each class's precision, recall and F1."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, product
from typing import NamedTuple

from gluetune.analysis.report.rows import ScoredRow
from gluetune.tasks.task import Label

#: Up to this many classes, a matrix is taken in at a glance, so the task's own order is kept.
_FEW = 20


class ClassScore(NamedTuple):
    """One class's row counts, and its precision, recall and F1 in percent."""

    name: str
    rows: int
    predicted: int
    precision: float | None
    recall: float | None
    f1: float


class ConfusionMatrix:
    """Counts how often each class is predicted rightly, and how often it is mistaken for each other.

    With several labels per row, each missed label counts as mistaken for each wrongly added one.
    """

    def __init__(self, classes: Sequence[str], rows: Iterable[ScoredRow]) -> None:
        self.gold: Counter[str] = Counter()
        self.predicted: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        #: Rows by (label, prediction).
        self.mistakes: Counter[tuple[str, str]] = Counter()
        for row in rows:
            gold, predicted = _label_set(row.example.label), _label_set(row.answer.prediction)
            self.gold.update(gold)
            self.predicted.update(predicted)
            self.hits.update(gold & predicted)
            self.mistakes.update(product(sorted(gold - predicted), sorted(predicted - gold)))

        # Scored rows may lack some of the task's classes, and hold others.
        occurring = self.gold.keys() | self.predicted.keys()
        names = [name for name in dict.fromkeys([*classes, *sorted(occurring)]) if name in occurring]
        self.crowded = len(names) > _FEW
        most_confused = chain.from_iterable(pair for pair, _ in self.mistakes.most_common())
        #: Among many, the most confused come first, each beside the class that it is taken for.
        self.names = list(dict.fromkeys([*most_confused, *names])) if self.crowded else names

    def count(self, label: str, prediction: str) -> int:
        """Return how many rows with this gold label got this prediction."""
        return self.hits[label] if label == prediction else self.mistakes[label, prediction]

    def cells(self) -> list[tuple[int, int, int]]:
        """Return the row, column and count of each non-empty cell of the matrix."""
        place = {name: position for position, name in enumerate(self.names)}
        pairs = [*((name, name) for name in self.names if self.hits[name]), *self.mistakes]
        return [(place[label], place[other], self.count(label, other)) for label, other in pairs]

    def scores(self) -> list[ClassScore]:
        """Return every class's scores, with the lowest F1 first."""
        return sorted(map(self._score, self.names), key=lambda score: score.f1)

    def _score(self, name: str) -> ClassScore:
        hits, gold, predicted = self.hits[name], self.gold[name], self.predicted[name]
        return ClassScore(
            name,
            gold,
            predicted,
            precision=100 * hits / predicted if predicted else None,
            recall=100 * hits / gold if gold else None,
            f1=200 * hits / (gold + predicted),
        )


def _label_set(label: Label | None) -> set[str]:
    return set(label) if isinstance(label, tuple) else {str(label)}
