"""Score predictions, decide which submission stands, and compute rank ranges, with the metrics of `score`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from gluetune.analysis.intervals import Interval, headline_interval, is_exact, suite_interval
from gluetune.analysis.scoring import headline
from gluetune.analysis.significance import ranks
from gluetune.analysis.significance.differences import differences, variance_components
from gluetune.analysis.significance.paired import BootstrappedRun, paired_bootstrap
from gluetune.board.hidden_test import HiddenTask, HiddenTest, Predictions
from gluetune.board.schemas import ROWS_TO_GAIN, Part, Scores
from gluetune.tasks.metrics import Answers, headline_metrics

#: Scores are rounded, because each further digit of a correlation or an error reveals more about the labels.
_DECIMALS, _DIGITS = 4, 6
_ROUNDING = 1e-9
#: Permutation tests need draws in proportion to the pairs, so their cost is quartic in the entries.
_MAX_PERMUTATION_ENTRIES = 22


def score_part(hidden_test: HiddenTest, predictions: Predictions, part: Part) -> Scores:
    """Return a submission's score, interval and per-task scores on the public or the private rows."""
    answered = [hidden for hidden in hidden_test.tasks if hidden.task.name in predictions]
    headlines = {hidden.task.name: _headline(hidden, predictions, part) for hidden in answered}
    score = _mean([headlines[hidden.task.name] for hidden in hidden_test.ranked_tasks])
    return Scores(
        score=score and _rounded(hidden_test, score),
        interval=_interval(hidden_test, predictions, part, headlines),
        tasks={name: value and _rounded(hidden_test, value) for name, value in headlines.items()},
    )


def score_if_standing(
    hidden_test: HiddenTest, new: Predictions, standing: Predictions | None
) -> dict[str, Any] | None:
    """Return the public scores to store if `new` becomes the standing submission, or else None."""
    if standing is None or beats_standing(hidden_test, new, standing):
        return score_part(hidden_test, new, "public").model_dump()
    return None


def beats_standing(hidden_test: HiddenTest, new: Predictions, standing: Predictions) -> bool:
    """Return whether `new` is clearly better than the standing submission on the public rows.

    This is Blum and Hardt's Ladder with a higher step: the gain must reach a paired standard error, and also
    five rows' worth.
    """
    score, to_beat = (
        _mean([_headline(hidden, predictions, "public") for hidden in hidden_test.ranked_tasks])
        for predictions in (new, standing)
    )
    if score is None or to_beat is None:
        return score is not None
    rows = sum(
        row.public for hidden in hidden_test.ranked_tasks for split in hidden.rows.values() for row in split
    )
    # An error has the label's unit, so a row is worth its share of the standing error.
    gain, all_rows = (score - to_beat, 100) if hidden_test.higher_is_better else (to_beat - score, to_beat)
    if gain <= 0 or gain < ROWS_TO_GAIN * all_rows / rows - _ROUNDING:
        return False
    challenger, holder = _resampled(hidden_test, [new, standing], "public")
    return gain >= math.sqrt(variance_components([challenger], [holder]).row_variance)


def rank_ranges(hidden_test: HiddenTest, entries: Iterable[Predictions], part: Part) -> list[tuple[int, int]]:
    """Return each entry's best and worst rank that paired tests allow. Undefined scores come last."""
    everyone = _resampled(hidden_test, entries, part)
    runs = [run for run in everyone if len(hidden_test.ranked_tasks) > 1 or _is_defined(run)]
    ranges = ranks.rank_ranges(runs, _p_values(runs) if len(runs) > 1 else {})
    return [ranges.get(run, (len(runs) + 1, len(everyone))) for run in everyone]


def _is_defined(run: BootstrappedRun) -> bool:
    return all(metric.score(part.answers) is not None for part in run.parts for metric in part.metrics)


def _p_values(runs: Sequence[BootstrappedRun]) -> dict[tuple[BootstrappedRun, BootstrappedRun], float]:
    """Return the p-value of the difference within every pair of runs, keyed with the better run first."""
    first = runs[0]
    pairs = list(combinations(sorted(runs, key=lambda run: run.score, reverse=first.higher_is_better), 2))
    if len(runs) <= _MAX_PERMUTATION_ENTRIES or is_exact(
        first.parts[0].metrics, [each.answers for each in first.parts]
    ):
        p_values = [found.p for found in differences([([a], [b]) for a, b in pairs])]
    else:
        p_values = [variance_components([a], [b]).p(a.score - b.score) for a, b in pairs]
    return dict(zip(pairs, p_values, strict=True))


def _headline(hidden: HiddenTask, predictions: Predictions, part: Part) -> float | None:
    return headline(hidden.task, hidden.scored(predictions[hidden.task.name], part))


def _mean(scores: Sequence[float | None]) -> float | None:
    """Return the mean over tasks. Among several, an undefined score counts as 0."""
    return scores[0] if len(scores) == 1 else fmean(score or 0 for score in scores)


def _rounded(hidden_test: HiddenTest, figure: float) -> float:
    """Round a score. An error keeps six significant digits, since more could reveal which rows are public."""
    return round(figure, _DECIMALS) if hidden_test.higher_is_better else float(f"{figure:.{_DIGITS}g}")


def _answers(hidden: HiddenTask, predictions: Predictions, part: Part) -> list[Answers]:
    scored = hidden.scored(predictions[hidden.task.name], part)
    return [Answers(hidden.task, split.examples, labels) for split, labels in scored]


def _interval(
    hidden_test: HiddenTest, predictions: Predictions, part: Part, headlines: Mapping[str, float | None]
) -> Interval | None:
    """Return the 95% interval of the mean score over the ranked tasks, or None if it is undefined."""
    tasks = [hidden for hidden in hidden_test.ranked_tasks if headlines[hidden.task.name] is not None]
    if not tasks:
        return None
    score = fmean(headlines[hidden.task.name] or 0 for hidden in tasks)
    measured = [(headline_metrics(each.task), _answers(each, predictions, part)) for each in tasks]
    interval = headline_interval(score, *measured[0]) if len(tasks) == 1 else suite_interval(score, measured)
    if interval is None or not all(map(math.isfinite, interval)):
        return None
    low, high = (_rounded(hidden_test, end * len(tasks) / len(hidden_test.ranked_tasks)) for end in interval)
    return low, high


def _resampled(hidden_test: HiddenTest, entries: Iterable[Predictions], part: Part) -> list[BootstrappedRun]:
    """Resample every entry's score on the same draws of rows, for paired comparisons."""
    runs = [
        [answers for hidden in hidden_test.ranked_tasks for answers in _answers(hidden, predictions, part)]
        for predictions in entries
    ]
    return paired_bootstrap(runs) if runs else []
