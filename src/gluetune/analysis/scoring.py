"""Computes the scores that a run records from its predictions.

A task's headline score is the mean of its metrics over its scored splits, unless one metric is named.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean

from gluetune.analysis.intervals import headline_interval, is_exact
from gluetune.analysis.slices import slice_rows, slicing_columns
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.runs.record import Result, Score
from gluetune.tasks.metrics import Answers, Metric, fitting_metrics, headline_metrics
from gluetune.tasks.task import Label, Task

#: Splits, each with predictions in its row order.
Scored = Sequence[tuple[Split, Sequence[Label]]]

MAX_SLICES = 200
#: Slices of more rows than this in all, or more slices, get an interval only where it has a closed form.
_RESAMPLED_ROWS, _RESAMPLED_SLICES = 10_000, 50
#: Below this, the interval of a correlation covers less than it claims.
_ROWS_FOR_CORRELATION = 300


def headline(task: Task, scored: Scored, metric: str | None = None) -> float | None:
    """Return the headline score without an interval, which is quick, or None if it is undefined."""
    return mean_score(headline_metrics(task, metric), pair_with_gold(task, scored))


def selection_score(task: Task, scored: Scored, metric: str | None = None) -> float:
    """Return the headline score as model selection maximises it: an error is negated, and None is -inf."""
    score = headline(task, scored, metric)
    if score is None:
        return -math.inf
    return score if headline_metrics(task, metric)[0].higher_is_better else -score


def score_result(
    task: Task, scored: Scored, *, metric: str | None = None, by: str | None = None
) -> tuple[Result, list[Notice]]:
    """Compute all of a run's scores and intervals, overall and for each split.

    Args:
        task: The task that was predicted.
        scored: Each split, with the predicted labels in its row order.
        metric: The metric to use as the headline, in place of the task's.
        by: A column whose values each get a separate score.

    Returns:
        The result, and warnings about it, such as that every prediction is the same.
    """
    metrics = headline_metrics(task, metric)
    splits = [split for split, _ in scored]
    answers = pair_with_gold(task, scored)
    examples = [example for split in answers for example in split.examples]
    columns = slicing_columns(task, examples, by)

    by_split: dict[str, Score] = {}
    notices: list[Notice] = []
    for split, split_answers in zip(splits, answers, strict=True):
        score = by_split[split.name] = _score(metrics, [split_answers])
        score.partial = split.partial
        score.by = {column: _slice_scores(metrics, split_answers, column) for column in columns}
        notices += _warnings(split, split_answers, score, metrics)

    if len(splits) == 1:
        overall = by_split[splits[0].name]
    else:
        overall = _score(metrics, answers)
        overall.partial = any(split.partial for split in splits)
        if columns:
            pooled = Answers(task, examples, [label for split in answers for label in split.predicted])
            overall.by = {column: _slice_scores(metrics, pooled, column) for column in columns}
    for column in columns:
        if (values := len(slice_rows(task, examples, column))) > MAX_SLICES:
            message = f"{column} has {values:,} values; only the {MAX_SLICES} commonest are scored."
            notices.append(Notice("many_slices", message))
    return Result(**dict(overall), split=_common_name(list(by_split)), splits=by_split), notices


def pair_with_gold(task: Task, scored: Scored) -> list[Answers]:
    """Pair each split's predictions with its gold labels, in the form that metrics read."""
    return [Answers(task, split.examples, predictions) for split, predictions in scored]


def mean_score(metrics: Sequence[Metric], splits: Sequence[Answers]) -> float | None:
    """Return the mean of every metric on every split, or None if any of them is undefined."""
    return mean_if_defined(metric.score(answers) for metric in metrics for answers in splits)


def mean_if_defined(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the scores, or None if there are none or any of them is None."""
    every = list(scores)
    defined = [score for score in every if score is not None]
    return fmean(defined) if defined and len(defined) == len(every) else None


def _score(metrics: Sequence[Metric], splits: Sequence[Answers], *, resample: bool = True) -> Score:
    """Return the headline score with its interval, the other metrics and the majority baseline.

    Without `resample`, there is an interval only if it needs no bootstrap.
    """
    score = mean_score(metrics, splits)
    affordable = resample or is_exact(metrics, splits)
    return Score(
        n=sum(map(len, splits)),
        metric=headline_name(metrics),
        score=score,
        interval=headline_interval(score, metrics, splits) if score is not None and affordable else None,
        metrics={metric.name: mean_score([metric], splits) for metric in fitting_metrics(splits[0].task)},
        majority=majority_score(metrics, splits),
    )


def headline_name(metrics: Sequence[Metric]) -> str:
    """Return the name of a headline made of these metrics, such as `mean(f1, accuracy)`."""
    names = [metric.name for metric in metrics]
    return names[0] if len(names) == 1 else f"mean({', '.join(names)})"


def official_headline(task: Task) -> str:
    """Return the name of the task's headline score when no --metric replaces it."""
    return headline_name(headline_metrics(task))


def is_constant(answers: Answers) -> bool:
    """Return whether every row got the same prediction, although the gold labels differ."""
    predicted, gold = (set(comparable(answers.task, labels)) for labels in (answers.predicted, answers.gold))
    return len(predicted) == 1 and len(gold) > 1 and answers.task.kind != "entity"


def majority_score(metrics: Sequence[Metric], splits: Sequence[Answers]) -> float | None:
    """Return the majority baseline: the score for always predicting each split's commonest label.

    Tasks whose answers are numbers or entities have none.
    """
    scores = []
    for answers in splits:
        if answers.task.kind in ("number", "entity") or not answers:
            return None
        counts = Counter(comparable(answers.task, answers.gold))
        commonest = [max(sorted(counts), key=counts.__getitem__)] * len(answers)
        scores.append(mean_score(metrics, [Answers(answers.task, answers.examples, commonest)]))
    return mean_if_defined(scores)


def comparable(task: Task, labels: Sequence[Label]) -> Sequence[Label]:
    """Sort each row's set of labels, so that equal sets compare equal. Other kinds are unchanged."""
    if task.kind != "multilabel":
        return labels
    return [tuple(sorted(set(names))) for names in labels if isinstance(names, tuple)]


def _slice_scores(metrics: Sequence[Metric], answers: Answers, column: str) -> dict[str, Score]:
    """Score the rows that have each value of `column`, for the `MAX_SLICES` commonest values."""
    slices = slice_rows(answers.task, answers.examples, column)
    resample = len(answers) <= _RESAMPLED_ROWS and len(slices) <= _RESAMPLED_SLICES
    return {
        value: _score(metrics, [answers.select(rows)], resample=resample)
        for value, rows in islice(slices.items(), MAX_SLICES)
    }


def _warnings(split: Split, answers: Answers, score: Score, metrics: Sequence[Metric]) -> Iterator[Notice]:
    """Warn if a split's score is partial, constant, near the majority baseline or from too few rows."""
    task = answers.task
    if split.partial:
        yield Notice(
            "partial",
            f"Only {len(split):,} of the {split.full_size:,} rows of {split.name} were scored, "
            "so the score is not comparable with one on the whole split.",
        )
    if is_constant(answers):
        (constant,) = comparable(task, answers.predicted[:1])
        message = f"Every prediction on {split.name} is {_describe(constant)}."
        if score.majority is not None:
            message += f" Always answering the commonest label scores {score.majority:.2f} ({score.metric})."
        yield Notice("one_class", message)
    if score.interval and score.majority is not None and score.interval[0] <= score.majority:
        question = " Is the label column the right one, and are there enough rows?" if task.columns else ""
        yield Notice(
            "no_better_than_majority",
            f"The 95% interval on {split.name} reaches down to {score.interval[0]:.2f}, and always answering "
            f"the commonest label scores {score.majority:.2f}, so the model may have learned "
            f"nothing.{question}",
        )
    if metrics[0].family == "correlation" and score.interval and len(split) < _ROWS_FOR_CORRELATION:
        yield Notice(
            "few_rows",
            f"{split.name} has {len(split)} rows. Under {_ROWS_FOR_CORRELATION}, "
            "the interval of a correlation tends to be too narrow.",
        )


def _describe(label: Label) -> str:
    if isinstance(label, tuple):
        return repr(";".join(label)) if label else "empty"
    return repr(label) if isinstance(label, str) else f"{label:g}"


def _common_name(splits: Sequence[str]) -> str:
    """Return one name for the splits, such as `validation` for MNLI's matched and mismatched."""
    families = {name.partition("_")[0] for name in splits}
    return families.pop() if len(splits) > 1 and len(families) == 1 else "+".join(splits)
