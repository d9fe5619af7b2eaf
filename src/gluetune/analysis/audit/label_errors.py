"""Finds likely label errors: the labels that disagree with a model's leave-one-out predictions."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from gluetune.analysis.audit.findings import Finding, Row
from gluetune.analysis.audit.ridge import Matrix, leave_one_out
from gluetune.analysis.grouping import grouped
from gluetune.data.units import classes_of
from gluetune.messages import Notice, log
from gluetune.tasks.task import Label, Task

_TEXTS_PER_BLOCK = 10_000
_FEWEST_TEXTS = 8
_LEAST_DOUBT = 0.5
#: Bounds on R². Below the first, the doubted rows are noise; below the second, they are mostly hard rows.
_USELESS_R2, _WEAK_R2 = 0.02, 0.25
#: Keeps the ratio of two class scores steady where both are near zero.
_SMOOTHING = 0.02

#: Each row's doubt, and the label that is suggested for it.
_Doubts = tuple[Matrix, Sequence[Label]]


class LabelSearch(BaseModel):
    """How many texts the search for wrong labels covered, and how well its model predicted their labels."""

    #: Distinct labelled texts, and how many of them were searched.
    texts: int
    searched: int = 0
    #: R²: the fraction of the labels' variance that the leave-one-out predictions explain.
    explained: float | None = None


class LabelErrors(NamedTuple):
    """The rows whose labels look wrong, with the extent of the search and its warnings."""

    findings: list[Finding]
    search: LabelSearch
    notices: list[Notice]


def find_label_errors(task: Task, by_text: Sequence[Sequence[Row]], *, limit: int, seed: int) -> LabelErrors:
    """Search a random sample of the texts for labels that look wrong.

    All the copies of a text are left out together, so that they cannot confirm one another's label.

    Args:
        task: The task that the rows belong to.
        by_text: The rows, grouped by text.
        limit: The most distinct texts to search.
        seed: Seeds the sample of texts.
    """
    labelled = [rows for rows in by_text if any(row.example.label is not None for row in rows)]
    search = LabelSearch(texts=len(labelled))
    drawn = np.random.default_rng(seed).permutation(len(labelled))[:limit]
    if task.kind not in _DOUBT_SCORERS:
        return _skipped(search, "its answers are choices that differ from row to row")
    if len(drawn) < _FEWEST_TEXTS:
        return _skipped(search, f"it needs at least {_FEWEST_TEXTS} labelled texts")

    log.info(f"Looking for wrong labels among {len(drawn):,} texts.")
    findings, explained = [], []
    for block in np.array_split(drawn, math.ceil(len(drawn) / _TEXTS_PER_BLOCK)):
        texts = [[row for row in labelled[text] if row.example.label is not None] for text in np.sort(block)]
        found, r_squared = _search_block(task, texts)
        findings += found
        explained.append(r_squared)
    search.searched, search.explained = len(drawn), float(np.mean(explained))
    reliable = findings if search.explained >= _USELESS_R2 else []
    return LabelErrors(reliable, search, list(_search_warnings(search)))


def _search_block(task: Task, texts: Sequence[Sequence[Row]]) -> tuple[list[Finding], float]:
    """Fit one ridge regression to these texts, and return the doubtful rows and the model's R²."""
    inputs = [[rows[0].example.fields[name] for name in task.fields] for rows in texts]
    # A text's copies are scored once per label, so that a million of them cost no more than one.
    cases = [
        (text, same)
        for text, rows in enumerate(texts)
        for same in grouped(rows, lambda row: row.example.label).values()
    ]
    text_of = np.array([text for text, _ in cases])
    names, labels = _as_matrix(task, [same[0] for _, same in cases])
    fractions = np.array([len(same) / len(texts[text]) for text, same in cases], np.float32)
    targets = np.zeros((len(texts), labels.shape[1]), np.float32)
    np.add.at(targets, text_of, labels * fractions[:, None])
    if not (variance := float(targets.var(axis=0, dtype=np.float64).sum())):
        return [], 0.0

    predicted = leave_one_out(inputs, targets)
    doubts, suggestions = _DOUBT_SCORERS[task.kind](labels, predicted[text_of], names)
    findings = [
        Finding(row, "wrong_label", suggestion=_as_label(task, suggestions[case]), doubt=float(doubts[case]))
        for case in np.flatnonzero(doubts >= _LEAST_DOUBT).tolist()
        for row in cases[case][1]
    ]
    return findings, 1 - float(np.square(targets - predicted).sum()) / len(texts) / variance


def _as_matrix(task: Task, rows: Sequence[Row]) -> tuple[list[str], Matrix]:
    """Encode the rows' labels as regression targets, and return the columns' names and the matrix.

    Each class that occurs gets an indicator column. A number gets one column, scaled to run from 0 to 1.
    """
    if task.kind == "number":
        lowest, highest = task.bounds or (0, 1)
        values = np.array([[row.example.label] for row in rows], np.float64)
        return [], ((values - lowest) / (highest - lowest or 1)).astype(np.float32)
    row_classes = [classes_of(task, row.example) for row in rows]
    occurring = set().union(*row_classes)
    column = {name: text for text, name in enumerate(name for name in task.classes if name in occurring)}
    matrix = np.zeros((len(rows), len(column)), np.float32)
    for line, names in zip(matrix, row_classes, strict=True):
        line[[column[name] for name in names]] = 1
    return list(column), matrix


def _as_label(task: Task, suggestion: Any) -> Label:
    """Turn a suggestion into a label of the task, which undoes the scaling of a number."""
    if task.kind != "number":
        return suggestion
    lowest, highest = task.bounds or (0, 1)
    digits = 2 - math.floor(math.log10(highest - lowest))
    return float(round(lowest + suggestion * (highest - lowest), digits))


def _class_doubts(labels: Matrix, scores: Matrix, names: Sequence[str]) -> _Doubts:
    """Return each row's doubt and best class, where every row has exactly one class.

    The doubt is 1 minus the ratio of the label's score to the lower of two references: the best class's
    score, and the label's mean score on its rows. A difference in place of the ratio would rank first the
    rows between two close classes, whose labels are usually right. Without the second reference, nearly every
    row of a small, hard class would be doubted.
    """
    scores = scores.clip(min=0) + _SMOOTHING
    expected = np.minimum(scores.max(axis=1), labels @ _mean_class_scores(labels, scores))
    doubts = 1 - (labels * scores).sum(axis=1) / expected
    return doubts, [names[best] for best in scores.argmax(axis=1)]


def _multilabel_doubts(labels: Matrix, scores: Matrix, names: Sequence[str]) -> _Doubts:
    """Return each row's doubt and corrected set of labels, where a row may have several.

    An absent label is doubted if it scores high. A present label is doubted if it scores far below its mean
    on the rows that have it, so a label that the model cannot learn casts no doubt on them.
    """
    scores = scores.clip(0, 1)
    doubts = np.where(labels, _mean_class_scores(labels, scores) - scores, scores)
    corrected = (labels == 1) ^ (doubts >= _LEAST_DOUBT)
    return doubts.max(axis=1), [tuple(compress(names, row)) for row in corrected]


def _mean_class_scores(labels: Matrix, scores: Matrix) -> Matrix:
    """Return each class's mean score over the rows that are labelled with it."""
    return (labels * scores).sum(axis=0) / labels.sum(axis=0)


def _number_doubts(labels: Matrix, predicted: Matrix, names: Sequence[str]) -> _Doubts:
    """Return each row's doubt and predicted value, where the labels are numbers.

    The doubt reaches 0.5 at four times the mean absolute error, or 3.2 standard deviations of normal errors.
    """
    predicted = predicted.clip(0, 1)
    errors = np.abs(labels - predicted)[:, 0] + np.finfo(np.float32).eps
    return 1 - 2 * errors.mean() / errors, predicted[:, 0].tolist()


_DOUBT_SCORERS = {"class": _class_doubts, "multilabel": _multilabel_doubts, "number": _number_doubts}


def _skipped(search: LabelSearch, reason: str) -> LabelErrors:
    message = f"There was no search for wrong labels: {reason}."
    return LabelErrors([], search, [Notice("not_searched", message)])


def _search_warnings(search: LabelSearch) -> Iterator[Notice]:
    """Warn if the search covered only a sample, or if its model predicts the labels poorly."""
    if search.searched < search.texts:
        yield Notice(
            "sampled",
            f"The search for wrong labels covered a random sample of {search.searched:,} of the "
            f"{search.texts:,} labelled texts; --limit raises it. All other checks cover every row.",
        )
    if (explained := search.explained or 0) < _USELESS_R2:
        message = "A bag-of-words model cannot predict these labels, so it cannot tell which are wrong."
        yield Notice("weak_search", message)
    elif explained < _WEAK_R2:
        yield Notice(
            "weak_search",
            f"A bag-of-words model explains only {explained:.0%} of the variance of these labels, "
            "so many of the rows that it doubts will be hard rather than wrong.",
        )
