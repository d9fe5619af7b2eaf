"""The metrics, each of which is a formula over sums of per-row counts (its sufficient statistics).

Adding up the rows gives the score. Adding them up with random weights gives a bootstrap replicate, and
adding up a mixture of two runs' rows gives a permuted one, so all statistics share one definition.
"""

from gluetune.tasks.metrics.answers import Answers, Floats
from gluetune.tasks.metrics.registry import METRICS, Metric, check_metric, fitting_metrics, headline_metrics

__all__ = ["METRICS", "Answers", "Floats", "Metric", "check_metric", "fitting_metrics", "headline_metrics"]
