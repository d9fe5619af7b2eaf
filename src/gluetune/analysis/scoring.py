"""From predictions to the result that a run records."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean

from gluetune.analysis.intervals import headline_interval, is_exact, suite_interval
from gluetune.analysis.slices import slice_rows, slicing_columns
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.runs.record import Result, Score
from gluetune.tasks.benchmark import Suite
from gluetune.tasks.metrics import Answers, Metric, fitting_metrics, headline_metrics
from gluetune.tasks.task import Example, Label, Task

#: Splits, each with predictions in its row order.
Scored = Sequence[tuple[Split, Sequence[Label]]]

MAX_SLICES = 200
#: Slices of more rows than this in all, or more slices, get an interval only where it has a closed form.
_RESAMPLED_ROWS, _RESAMPLED_SLICES = 10_000, 50
#: Below this, the interval of a correlation covers less than it claims.
_ROWS_FOR_CORRELATION = 300


def headline(task: Task, scored: Scored, metric: str | None = None) -> float | None:
    """The headline score alone, without the cost of an interval."""
    return _mean_score(headline_metrics(task, metric), _answers(task, scored))


def selection_score(task: Task, scored: Scored, metric: str | None = None) -> float:
    """The headline turned so that higher is always better, and an undefined score is the worst."""
    score = headline(task, scored, metric)
    if score is None:
        return -math.inf
    return score if headline_metrics(task, metric)[0].higher_is_better else -score


def score_result(
    task: Task, scored: Scored, *, metric: str | None = None, by: str | None = None
) -> tuple[Result, list[Notice]]:
    """Every figure of a run: the mean over the splits, and each split's own."""
    metrics = headline_metrics(task, metric)
    splits = [split for split, _ in scored]
    answers = _answers(task, scored)
    examples = [example for split in answers for example in split.examples]
    columns = slicing_columns(task, examples, by)

    own: dict[str, Score] = {}
    notices: list[Notice] = []
    for split, split_answers in zip(splits, answers, strict=True):
        score = own[split.name] = _score(metrics, [split_answers])
        score.partial = split.partial
        score.by = {column: _slice_scores(metrics, split_answers, column) for column in columns}
        notices += _notices(split, split_answers, score, metrics)

    if len(splits) == 1:
        overall = own[splits[0].name]
    else:
        overall = _score(metrics, answers)
        overall.partial = any(split.partial for split in splits)
        if columns:
            pooled = Answers(task, examples, [label for split in answers for label in split.predicted])
            overall.by = {column: _slice_scores(metrics, pooled, column) for column in columns}
    notices += _slicing_notices(task, examples, columns)
    return Result(**dict(overall), split=_common_name(list(own)), splits=own), notices


def suite_score(suite: Suite, scored: Mapping[str, Scored]) -> Score:
    """The GLUE or SuperGLUE score from predictions by task name. `metrics` holds each task's headline."""
    tasks = [benchmark.task for benchmark in suite.benchmarks]
    if missing := [task.name for task in tasks if task.name not in scored]:
        raise UsageError(
            "missing_task",
            f"The {suite.name} score needs every task, and lacks predictions for {', '.join(missing)}. "
            "Add them, or score the other tasks one by one.",
        )
    parts = {task.name: (headline_metrics(task), _answers(task, scored[task.name])) for task in tasks}
    headlines = {name: _mean_score(*part) for name, part in parts.items()}
    score = _mean_if_defined(headlines.values())
    splits = [split for task in tasks for split, _ in scored[task.name]]
    return Score(
        n=sum(map(len, splits)),
        metric=suite.name,
        score=score,
        interval=None if score is None else suite_interval(score, list(parts.values())),
        metrics=headlines,
        partial=any(split.partial for split in splits),
    )


def _answers(task: Task, scored: Scored) -> list[Answers]:
    return [Answers(task, split.examples, predictions) for split, predictions in scored]


def _mean_score(metrics: Sequence[Metric], splits: Sequence[Answers]) -> float | None:
    return _mean_if_defined(metric.score(answers) for metric in metrics for answers in splits)


def _mean_if_defined(scores: Iterable[float | None]) -> float | None:
    every = list(scores)
    defined = [score for score in every if score is not None]
    return fmean(defined) if defined and len(defined) == len(every) else None


def _score(metrics: Sequence[Metric], splits: Sequence[Answers], *, resample: bool = True) -> Score:
    score = _mean_score(metrics, splits)
    affordable = resample or is_exact(metrics, splits)
    return Score(
        n=sum(map(len, splits)),
        metric=headline_name(metrics),
        score=score,
        interval=headline_interval(score, metrics, splits) if score is not None and affordable else None,
        metrics={metric.name: _mean_score([metric], splits) for metric in fitting_metrics(splits[0].task)},
        majority=majority_score(metrics, splits),
    )


def headline_name(metrics: Sequence[Metric]) -> str:
    names = [metric.name for metric in metrics]
    return names[0] if len(names) == 1 else f"mean({', '.join(names)})"


def official_headline(task: Task) -> str:
    """The name of the headline when no --metric replaces it."""
    return headline_name(headline_metrics(task))


def is_constant(answers: Answers) -> bool:
    """Whether every row got one answer, though the labels differ."""
    predicted, gold = (set(comparable(answers.task, labels)) for labels in (answers.predicted, answers.gold))
    return len(predicted) == 1 and len(gold) > 1 and answers.task.kind != "entity"


def majority_score(metrics: Sequence[Metric], splits: Sequence[Answers]) -> float | None:
    """The headline for always answering each split's commonest label."""
    return _mean_if_defined(_majority(metrics, answers) for answers in splits)


def _majority(metrics: Sequence[Metric], answers: Answers) -> float | None:
    task = answers.task
    if task.kind in ("number", "entity") or not answers:
        return None
    counts = Counter(comparable(task, answers.gold))
    commonest = max(sorted(counts), key=counts.__getitem__)
    return _mean_score(metrics, [Answers(task, answers.examples, [commonest] * len(answers))])


def comparable(task: Task, labels: Sequence[Label]) -> Sequence[Label]:
    """Several labels are one answer in whatever order they come."""
    if task.kind != "multilabel":
        return labels
    return [tuple(sorted(set(names))) for names in labels if isinstance(names, tuple)]


def _slice_scores(metrics: Sequence[Metric], answers: Answers, column: str) -> dict[str, Score]:
    slices = slice_rows(answers.task, answers.examples, column)
    resample = len(answers) <= _RESAMPLED_ROWS and len(slices) <= _RESAMPLED_SLICES
    return {
        value: _score(metrics, [answers.select(rows)], resample=resample)
        for value, rows in islice(slices.items(), MAX_SLICES)
    }


def _slicing_notices(task: Task, examples: Sequence[Example], columns: Sequence[str]) -> Iterator[Notice]:
    for column in columns:
        if (values := len(slice_rows(task, examples, column))) > MAX_SLICES:
            yield Notice(
                "many_slices", f"{column} has {values:,} values; only the {MAX_SLICES} commonest are scored."
            )


def _notices(split: Split, answers: Answers, score: Score, metrics: Sequence[Metric]) -> Iterator[Notice]:
    task = answers.task
    if split.partial:
        yield Notice(
            "partial",
            f"Only {len(split):,} of the {split.full_size:,} rows of {split.name} were scored, "
            "so the score is not comparable with one on the whole split.",
        )
    if is_constant(answers):
        message = (
            f"Every prediction on {split.name} is {_describe(*comparable(task, answers.predicted[:1]))}."
        )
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
    """`validation` for `validation_matched` and `validation_mismatched`."""
    families = {name.partition("_")[0] for name in splits}
    return families.pop() if len(splits) > 1 and len(families) == 1 else "+".join(splits)
