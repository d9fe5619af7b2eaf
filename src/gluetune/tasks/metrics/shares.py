"""Metrics that are the share of marks earned: their two sums are (earned, possible)."""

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


def share(sums: Floats) -> Floats:
    return 100 * (sums[..., 0] / sums[..., 1])


def right_rows(answers: Answers) -> Tally:
    return _marks(_right(answers))


def exact_matches(answers: Answers) -> Tally:
    """ReCoRD: queries answered with any gold entity. MultiRC: questions with every option right."""
    if answers.task.kind == "entity":
        return _marks([words in accepted for accepted, words in _entities(answers)])
    right = _right(answers)
    questions = _rows_by((row.group, (row.tags or {})["question"]) for row in answers.examples)
    return _joint_marks(answers, {rows[0]: all(right[row] for row in rows) for rows in questions})


def token_overlaps(answers: Answers) -> Tally:
    return _marks(
        [
            max((_token_f1(gold, words) for gold in accepted), default=0)
            for accepted, words in _entities(answers)
        ]
    )


def agreeing_pairs(answers: Answers) -> Tally:
    """Minimal pairs given one answer, right or wrong. Half a pair, as `--limit` may leave, is not counted."""
    pairs = [rows for rows in _rows_by(row.group for row in answers.examples) if len(rows) == 2]
    predicted = answers.predicted
    return _joint_marks(answers, {first: predicted[first] == predicted[second] for first, second in pairs})


def _right(answers: Answers) -> list[bool]:
    rows = zip(answers.gold, answers.predicted, strict=True)
    if answers.task.kind == "multilabel":
        return [set(gold) == set(predicted) for gold, predicted in rows]
    return [gold == predicted for gold, predicted in rows]


def _rows_by(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows.values()


def _marks(earned: ArrayLike, possible: ArrayLike = 1) -> Tally:
    rows = np.column_stack(np.broadcast_arrays(earned, possible)).astype(float)
    total = rows[:, 1].sum()
    return Tally(csr_array(rows), extremes=np.array([[0, total], [total, total]]))


def _joint_marks(answers: Answers, earned_by_first_row: dict[int, bool]) -> Tally:
    """A mark that several rows earn together is entered on the first; they are resampled together."""
    earned, possible = np.zeros((2, len(answers)))
    earned[list(earned_by_first_row)] = list(earned_by_first_row.values())
    possible[list(earned_by_first_row)] = 1
    return _marks(earned, possible)


def _entities(answers: Answers) -> Iterable[tuple[list[list[str]], list[str]]]:
    for accepted, predicted in zip(answers.gold, answers.predicted, strict=True):
        yield [_words(entity) for entity in accepted], _words(predicted)


def _words(entity: str) -> list[str]:
    """The normalisation of ReCoRD's own scorer, in its order."""
    return _ARTICLES.sub(" ", entity.lower().translate(_PUNCTUATION)).split()


def _token_f1(gold: list[str], predicted: list[str]) -> float:
    shared = (Counter(gold) & Counter(predicted)).total()
    return 2 * shared / (len(gold) + len(predicted)) if shared else 0
