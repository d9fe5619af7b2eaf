"""Every metric is a formula over sums of per-row counts.

Adding up the rows gives the score. Adding them up with random weights gives a resampled score, and
adding up a mixture of two runs' rows gives a permuted one, so all statistics share one definition.
"""

from gluetune.tasks.metrics.answers import Answers, Floats, Tally
from gluetune.tasks.metrics.table import METRICS, Metric, check_metric, fitting_metrics, headline_metrics

__all__ = [
    "METRICS",
    "Answers",
    "Floats",
    "Metric",
    "Tally",
    "check_metric",
    "fitting_metrics",
    "headline_metrics",
]
