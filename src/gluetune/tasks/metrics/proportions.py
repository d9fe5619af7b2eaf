"""Metrics that are proportions, such as accuracy. Their two sums are the numerator and the denominator."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from gluetune.tasks.metrics.answers import Answers, Floats, Tally

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def percentage(sums: Floats) -> Floats:
    """Return the first sum as a percentage of the second."""
    return 100 * (sums[..., 0] / sums[..., 1])


def right_rows(answers: Answers) -> Tally:
    """Tally whether each row's prediction is right, for accuracy."""
    return _tally(_right(answers))


def exact_matches(answers: Answers) -> Tally:
    """Tally exact matches: ReCoRD queries given any gold entity, or MultiRC questions wholly right."""
    if answers.task.kind == "entity":
        return _tally([words in accepted for accepted, words in _entities(answers)])
    right = _right(answers)
    questions = _rows_by((row.group, (row.tags or {})["question"]) for row in answers.examples)
    return _group_tally(answers, {rows[0]: all(right[row] for row in rows) for rows in questions})


def token_overlaps(answers: Answers) -> Tally:
    """Tally each ReCoRD query's best token F1 between the prediction and a gold entity."""
    rows = _entities(answers)
    return _tally([max((_token_f1(gold, words) for gold in accepted), default=0) for accepted, words in rows])


def agreeing_pairs(answers: Answers) -> Tally:
    """Tally the minimal pairs whose two rows get the same prediction, for gender parity.

    Half a pair, as `--limit` may leave, is not counted.
    """
    pairs = [rows for rows in _rows_by(row.group for row in answers.examples) if len(rows) == 2]
    predicted = answers.predicted
    return _group_tally(answers, {first: predicted[first] == predicted[second] for first, second in pairs})


def _right(answers: Answers) -> list[bool]:
    """Return whether each prediction equals its gold label. A set of labels must match in full."""
    rows = zip(answers.gold, answers.predicted, strict=True)
    if answers.task.kind == "multilabel":
        return [set(gold) == set(predicted) for gold, predicted in rows]
    return [gold == predicted for gold, predicted in rows]


def _rows_by(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """Group the rows' positions by their keys."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows.values()


def _tally(correct: ArrayLike, counted: ArrayLike = 1) -> Tally:
    """Build the tally of a proportion from each row's part of the numerator and of the denominator."""
    rows = np.column_stack(np.broadcast_arrays(correct, counted)).astype(float)
    total = rows[:, 1].sum()
    return Tally(csr_array(rows), extremes=np.array([[0, total], [total, total]]))


def _group_tally(answers: Answers, correct_by_first_row: dict[int, bool]) -> Tally:
    """Build the tally of a proportion over groups of rows, by entering each group on its first row.

    That is safe because a group's rows are resampled together.
    """
    correct, counted = np.zeros((2, len(answers)))
    correct[list(correct_by_first_row)] = list(correct_by_first_row.values())
    counted[list(correct_by_first_row)] = 1
    return _tally(correct, counted)


def _entities(answers: Answers) -> Iterable[tuple[list[list[str]], list[str]]]:
    """Yield each row's accepted entities and predicted entity, as lists of normalised words."""
    for accepted, predicted in zip(answers.gold, answers.predicted, strict=True):
        yield [_normalised_words(entity) for entity in accepted], _normalised_words(predicted)


def _normalised_words(entity: str) -> list[str]:
    """Split an entity into words without case, punctuation or articles, as ReCoRD's official scorer does."""
    return _ARTICLES.sub(" ", entity.lower().translate(_PUNCTUATION)).split()


def _token_f1(gold: list[str], predicted: list[str]) -> float:
    shared = (Counter(gold) & Counter(predicted)).total()
    return 2 * shared / (len(gold) + len(predicted)) if shared else 0
