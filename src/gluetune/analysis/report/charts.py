"""Draws the charts of the report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gluetune.analysis.pages.rendering import BLUE, GREY, ORANGE, chart
from gluetune.analysis.report.calibration import Calibration
from gluetune.analysis.report.history import BinnedLoad, RoutingStep, expert_changes
from gluetune.analysis.report.rows import ScoredRow

_MOST_POINTS = 1000
_POINTS_ON_A_TREND = 60


@chart
def loss(axes: Axes, losses: Mapping[int, float]) -> None:
    """Plot the training loss by step. A long run gets a smoothed line over the faint raw one."""
    points = np.array(list(losses.items()))

    def means(most: int) -> np.ndarray:
        return np.array([part.mean(axis=0) for part in np.array_split(points, min(most, len(points)))]).T

    if len(points) > _POINTS_ON_A_TREND:
        axes.plot(*means(_MOST_POINTS), color=BLUE, alpha=0.22, linewidth=0.8)
        axes.plot(*means(min(_POINTS_ON_A_TREND, len(points) // 4)), color=BLUE)
    else:
        axes.plot(*points.T, ".-", color=BLUE)
    _label_by_step(axes, "Training loss")


@chart
def selection(axes: Axes, scores: Mapping[int, float], selected_step: int | None) -> None:
    """Plot the score that chose the checkpoint by step, and highlight the step that was kept."""
    axes.plot(list(scores), list(scores.values()), "o-", color=BLUE)
    if selected_step is not None and selected_step in scores:
        axes.plot(selected_step, scores[selected_step], "o", color=ORANGE, markersize=9)
    _label_by_step(axes, "Score")


@chart
def expert_load(axes: Axes, steps: Mapping[int, RoutingStep]) -> None:
    """Draw a heat map of the percentage of tokens that each expert took, by step."""
    edges, load = BinnedLoad.of(steps)
    load = 100 * load[: max(np.flatnonzero(load.any(axis=1)), default=0) + 1]  # Later slots were never used.
    rows = np.arange(len(load) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, load, cmap="Blues", vmin=0, vmax=load.max() or 100, rasterized=True)
    axes.figure.colorbar(mesh, label="Tokens taken (%)").outline.set_visible(False)
    _label_by_step(axes, "Expert")
    axes.grid(False)
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))


@chart
def experts_per_token(axes: Axes, steps: Mapping[int, RoutingStep]) -> None:
    """Plot the mean number of experts per token by step, and mark where experts came or went."""
    edges, load = BinnedLoad.of(steps)
    axes.stairs(load.sum(axis=0), edges, baseline=None, color=BLUE, linewidth=1.5)
    for step in expert_changes(steps):
        axes.axvline(step, linestyle="--", color=ORANGE, linewidth=1)
    axes.set_ylim(0, max(1.15 * load.sum(axis=0).max(), 1))
    _label_by_step(axes, "Experts per token")


@chart
def reliability(axes: Axes, calibration: Calibration, x_label: str, y_label: str) -> None:
    """Draw a reliability diagram: accuracy against confidence, over a histogram of the confidences."""
    bins = calibration.bins()
    centres = [each.confidence for each in bins]
    heights = [100 * each.n / len(calibration.probabilities) for each in bins]
    starts = [each.start for each in bins]
    axes.bar(starts, heights, bins[0].end - bins[0].start, align="edge", color="#e1e5ec", edgecolor="white")
    axes.plot([0, 1], [0, 100], "--", color=GREY, linewidth=1)
    lows, highs = np.array([each.interval for each in bins]).T
    axes.vlines(centres, lows, highs, color=BLUE, alpha=0.35, linewidth=2)
    axes.plot(centres, [each.accuracy for each in bins], "o-", color=BLUE, clip_on=False)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 100))


@chart
def coverage(axes: Axes, calibration: Calibration) -> None:
    """Plot accuracy against coverage, as rows below a rising confidence threshold go unanswered."""
    covered, accuracy = calibration.coverage_curve()
    shown = _evenly_spaced(len(covered))
    axes.plot(covered[shown], accuracy[shown], color=BLUE)
    labelled_at = 100.0
    for each in calibration.thresholds():
        place = each.coverage, each.accuracy
        axes.plot(*place, "o", color=ORANGE, clip_on=False)
        if labelled_at - each.coverage > 8:  # Any nearer, and the labels would collide.
            axes.annotate(f"{each.confidence:g}", place, (3, 6), textcoords="offset points", color=ORANGE)
            labelled_at = each.coverage
    axes.set(xlabel="Coverage: rows answered (%)", ylabel="Accuracy on them (%)", xlim=(0, 100))
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 100])


@chart
def scatter(axes: Axes, rows: Sequence[ScoredRow]) -> None:
    """Plot predicted numbers against their labels."""
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    ends = [pairs.min(), pairs.max()]
    axes.plot(ends, ends, "--", color=GREY, linewidth=1)
    labels, predictions = pairs[_evenly_spaced(len(pairs))].T
    axes.scatter(labels, predictions, s=14, color=BLUE, alpha=0.4, linewidths=0)
    axes.set(xlabel="Label", ylabel="Prediction")


@chart
def residuals(axes: Axes, rows: Sequence[ScoredRow]) -> None:
    """Draw a histogram of the predictions minus their labels."""
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    axes.hist(pairs[:, 1] - pairs[:, 0], bins=31, color=BLUE, edgecolor="white")
    axes.axvline(0, linestyle="--", color=GREY, linewidth=1)
    axes.set(xlabel="Prediction minus label", ylabel="Rows")


def _label_by_step(axes: Axes, quantity: str) -> None:
    axes.set(xlabel="Step", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _evenly_spaced(n: int) -> list[int]:
    """Return evenly spaced positions among `n`, few enough to keep the page small."""
    return np.linspace(0, n - 1, min(n, _MOST_POINTS)).round().astype(int).tolist()
