"""Scores, the rule for which submission stands, and rank ranges, all from the scorer that training uses."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from gluetune.analysis.intervals import Interval, headline_interval, is_exact, suite_interval
from gluetune.analysis.scoring import headline
from gluetune.analysis.significance import ranks
from gluetune.analysis.significance.differences import differences, noise_of
from gluetune.analysis.significance.resampled import Resampled, resample
from gluetune.board.exam import Exam, HiddenTask, Predictions
from gluetune.board.views import Marks, Part
from gluetune.tasks.metrics import Answers, headline_metrics

#: Each further digit of a correlation or an error would tell more about the labels.
_DECIMALS, _DIGITS = 4, 6
#: Beating the noise is not enough: hundreds of small edits would still climb, a row or two at a time.
_ROWS_TO_GAIN = 5
_ROUNDING = 1e-9
#: Swap tests need draws in proportion to the pairs, so their cost grows with the entries' fourth power.
_MOST_SWAPPED = 22


def mark(exam: Exam, predictions: Predictions, part: Part) -> Marks:
    answered = [hidden for hidden in exam.tasks if hidden.task.name in predictions]
    headlines = {hidden.task.name: _headline(hidden, predictions, part) for hidden in answered}
    score = _mean([headlines[hidden.task.name] for hidden in exam.ranked_tasks])
    return Marks(
        score=score and _rounded(exam, score),
        interval=_interval(exam, predictions, part, headlines),
        tasks={name: own and _rounded(exam, own) for name, own in headlines.items()},
    )


def displaces(exam: Exam, new: Predictions, standing: Predictions) -> bool:
    """Blum and Hardt's Ladder: gain a paired standard error in public, and five rows' worth besides."""
    score, to_beat = (
        _mean([_headline(hidden, predictions, "public") for hidden in exam.ranked_tasks])
        for predictions in (new, standing)
    )
    if score is None or to_beat is None:
        return score is not None
    rows = sum(row.public for hidden in exam.ranked_tasks for split in hidden.rows.values() for row in split)
    # An error has the label's unit, so a row is worth its share of the standing error.
    gain, all_rows = (score - to_beat, 100) if exam.higher_is_better else (to_beat - score, to_beat)
    if gain <= 0 or gain < _ROWS_TO_GAIN * all_rows / rows - _ROUNDING:
        return False
    challenger, holder = _resampled(exam, [new, standing], "public")
    return gain >= math.sqrt(noise_of([challenger], [holder]).row_variance)


def rank_ranges(exam: Exam, entries: Iterable[Predictions], part: Part) -> list[tuple[int, int]]:
    """Each entry's best and worst rank. Those whose score is undefined share the last places."""
    everyone = _resampled(exam, entries, part)
    runs = [run for run in everyone if len(exam.ranked_tasks) > 1 or _is_defined(run)]
    ranges = ranks.rank_ranges(runs, _p_values(runs) if len(runs) > 1 else {})
    return [ranges.get(run, (len(runs) + 1, len(everyone))) for run in everyone]


def _is_defined(run: Resampled) -> bool:
    return all(metric.score(part.answers) is not None for part in run.parts for metric in part.metrics)


def _p_values(runs: Sequence[Resampled]) -> dict[tuple[Resampled, Resampled], float]:
    """Of every pair, with its leader first."""
    first = runs[0]
    pairs = list(combinations(sorted(runs, key=lambda run: run.score, reverse=first.higher_is_better), 2))
    if len(runs) <= _MOST_SWAPPED or is_exact(first.parts[0].metrics, [each.answers for each in first.parts]):
        p_values = [found.p for found in differences([([a], [b]) for a, b in pairs])]
    else:
        p_values = [noise_of([a], [b]).p(a.score - b.score) for a, b in pairs]
    return dict(zip(pairs, p_values, strict=True))


def _headline(hidden: HiddenTask, predictions: Predictions, part: Part) -> float | None:
    return headline(hidden.task, hidden.scored(predictions[hidden.task.name], part))


def _mean(scores: Sequence[float | None]) -> float | None:
    """Among several tasks an undefined score counts as 0, or one constant answer would void all the rest."""
    return scores[0] if len(scores) == 1 else fmean(score or 0 for score in scores)


def _rounded(exam: Exam, figure: float) -> float:
    """An error may be of any size. In full, one of huge predictions would spell out which rows are public."""
    return round(figure, _DECIMALS) if exam.higher_is_better else float(f"{figure:.{_DIGITS}g}")


def _answers(hidden: HiddenTask, predictions: Predictions, part: Part) -> list[Answers]:
    scored = hidden.scored(predictions[hidden.task.name], part)
    return [Answers(hidden.task, split.examples, labels) for split, labels in scored]


def _interval(
    exam: Exam, predictions: Predictions, part: Part, headlines: Mapping[str, float | None]
) -> Interval | None:
    tasks = [hidden for hidden in exam.ranked_tasks if headlines[hidden.task.name] is not None]
    if not tasks:
        return None
    score = fmean(headlines[hidden.task.name] or 0 for hidden in tasks)
    measured = [(headline_metrics(each.task), _answers(each, predictions, part)) for each in tasks]
    interval = headline_interval(score, *measured[0]) if len(tasks) == 1 else suite_interval(score, measured)
    if interval is None or not all(map(math.isfinite, interval)):
        return None
    low, high = (_rounded(exam, end * len(tasks) / len(exam.ranked_tasks)) for end in interval)
    return low, high


def _resampled(exam: Exam, entries: Iterable[Predictions], part: Part) -> list[Resampled]:
    runs = [
        [answers for hidden in exam.ranked_tasks for answers in _answers(hidden, predictions, part)]
        for predictions in entries
    ]
    return resample(runs) if runs else []
