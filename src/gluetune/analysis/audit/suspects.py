"""The labels that a model which has not seen their text disagrees with."""

import math
from collections.abc import Callable, Iterator, Sequence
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

_BLOCK = 10_000
_FEWEST_TEXTS = 8
_LEAST_DOUBT = 0.5
#: Shares of the labels' variance. Below the first, suspects are noise; below the second, mostly hard rows.
_USELESS, _WEAK = 0.02, 0.25
#: Keeps the ratio of two supports steady where both are near zero.
_SMOOTHING = 0.02

#: From the labels and their predictions, each [rows, outputs], and the outputs' names: each row's doubt
#: and a better label.
Judge = Callable[[Matrix, Matrix, Sequence[str]], tuple[Matrix, Sequence[Label]]]


class Search(BaseModel):
    """How far the search for wrong labels went."""

    #: Distinct labelled texts, and how many of them were searched.
    texts: int
    searched: int = 0
    #: The share of the labels' variance that the predictions explain.
    explained: float | None = None


class Suspects(NamedTuple):
    findings: list[Finding]
    search: Search
    notices: list[Notice]


def find_suspects(task: Task, by_text: Sequence[Sequence[Row]], *, limit: int, seed: int) -> Suspects:
    """Copies of a text are left out together, so that they cannot vouch for one another."""
    labelled = [rows for rows in by_text if any(row.example.label is not None for row in rows)]
    search = Search(texts=len(labelled))
    drawn = np.random.default_rng(seed).permutation(len(labelled))[:limit]
    if task.kind not in _JUDGES:
        return _skipped(search, "its answers are choices that differ from row to row")
    if len(drawn) < _FEWEST_TEXTS:
        return _skipped(search, f"it needs at least {_FEWEST_TEXTS} labelled texts")

    log.info(f"Looking for wrong labels among {len(drawn):,} texts.")
    findings, explained = [], []
    for block in np.array_split(drawn, math.ceil(len(drawn) / _BLOCK)):
        texts = [[row for row in labelled[at] if row.example.label is not None] for at in np.sort(block)]
        found, share = _search_block(task, texts)
        findings += found
        explained.append(share)
    search.searched, search.explained = len(drawn), float(np.mean(explained))
    return Suspects(findings if search.explained >= _USELESS else [], search, list(_caveats(search)))


def _search_block(task: Task, texts: Sequence[Sequence[Row]]) -> tuple[list[Finding], float]:
    """The doubtful rows, and the share of variance explained."""
    inputs = [[rows[0].example.fields[name] for name in task.fields] for rows in texts]
    # A text's copies are judged once per label, so that a million of them cost no more than one.
    cases = [
        (at, same)
        for at, rows in enumerate(texts)
        for same in grouped(rows, lambda row: row.example.label).values()
    ]
    text_of = np.array([at for at, _ in cases])
    names, labels = _as_matrix(task, [same[0] for _, same in cases])
    shares = np.array([len(same) / len(texts[at]) for at, same in cases], np.float32)
    targets = np.zeros((len(texts), labels.shape[1]), np.float32)
    np.add.at(targets, text_of, labels * shares[:, None])
    if not (variance := float(targets.var(axis=0, dtype=np.float64).sum())):
        return [], 0.0

    predicted = leave_one_out(inputs, targets)
    doubts, suggestions = _JUDGES[task.kind](labels, predicted[text_of], names)
    findings = [
        Finding(row, "wrong_label", suggestion=_as_label(task, suggestions[case]), doubt=float(doubts[case]))
        for case in np.flatnonzero(doubts >= _LEAST_DOUBT).tolist()
        for row in cases[case][1]
    ]
    return findings, 1 - float(np.square(targets - predicted).sum()) / len(texts) / variance


def _as_matrix(task: Task, rows: Sequence[Row]) -> tuple[list[str], Matrix]:
    """A column for each class that occurs or, for a number, its place between the task's bounds."""
    if task.kind == "number":
        lowest, highest = task.bounds or (0, 1)
        values = np.array([[row.example.label] for row in rows], np.float64)
        return [], ((values - lowest) / (highest - lowest or 1)).astype(np.float32)
    own = [classes_of(task, row.example) for row in rows]
    occurring = set().union(*own)
    column = {name: at for at, name in enumerate(name for name in task.classes if name in occurring)}
    matrix = np.zeros((len(rows), len(column)), np.float32)
    for line, names in zip(matrix, own, strict=True):
        line[[column[name] for name in names]] = 1
    return list(column), matrix


def _as_label(task: Task, suggestion: Any) -> Label:
    if task.kind != "number":
        return suggestion
    lowest, highest = task.bounds or (0, 1)
    digits = 2 - math.floor(math.log10(highest - lowest))
    return float(round(lowest + suggestion * (highest - lowest), digits))


def _judge_class(labels: Matrix, support: Matrix, names: Sequence[str]) -> tuple[Matrix, Sequence[Label]]:
    """How far the label's support falls short, as a ratio, of the best class's and of what it usually gets.

    A difference would rank first the rows between two close classes, whose labels are usually right.
    Without the usual support, nearly every row of a small, hard class would be doubted.
    """
    support = support.clip(min=0) + _SMOOTHING
    expected = np.minimum(support.max(axis=1), labels @ _usual_support(labels, support))
    doubts = 1 - (labels * support).sum(axis=1) / expected
    return doubts, [names[best] for best in support.argmax(axis=1)]


def _judge_labels(labels: Matrix, support: Matrix, names: Sequence[str]) -> tuple[Matrix, Sequence[Label]]:
    """A label is missing if it has much support, and spurious if it has far less than where it is given.

    So a label that the model cannot learn casts no doubt on the rows that have it.
    """
    support = support.clip(0, 1)
    doubts = np.where(labels, _usual_support(labels, support) - support, support)
    corrected = (labels == 1) ^ (doubts >= _LEAST_DOUBT)
    return doubts.max(axis=1), [tuple(compress(names, row)) for row in corrected]


def _usual_support(labels: Matrix, support: Matrix) -> Matrix:
    return (labels * support).sum(axis=0) / labels.sum(axis=0)


def _judge_number(labels: Matrix, predicted: Matrix, names: Sequence[str]) -> tuple[Matrix, Sequence[Label]]:
    """A miss of four times the mean, which is 3.2 deviations of normal errors, has a doubt of a half."""
    predicted = predicted.clip(0, 1)
    misses = np.abs(labels - predicted)[:, 0] + np.finfo(np.float32).eps
    return 1 - 2 * misses.mean() / misses, predicted[:, 0].tolist()


_JUDGES: dict[str, Judge] = {"class": _judge_class, "multilabel": _judge_labels, "number": _judge_number}


def _skipped(search: Search, reason: str) -> Suspects:
    return Suspects([], search, [Notice("not_searched", f"There was no search for wrong labels: {reason}.")])


def _caveats(search: Search) -> Iterator[Notice]:
    if search.searched < search.texts:
        yield Notice(
            "sampled",
            f"The search for wrong labels covered a random sample of {search.searched:,} of the "
            f"{search.texts:,} labelled texts; --limit raises it. All other checks cover every row.",
        )
    if (explained := search.explained or 0) < _USELESS:
        yield Notice(
            "weak_search", "A model of words cannot predict these labels, so it cannot tell which are wrong."
        )
    elif explained < _WEAK:
        yield Notice(
            "weak_search",
            f"A model of words explains only {explained:.0%} of the variance of these labels, "
            "so many of the rows that it doubts will be hard rather than wrong.",
        )
