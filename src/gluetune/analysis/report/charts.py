"""The report's charts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gluetune.analysis.pages.drawing import BLUE, GREY, ORANGE, chart
from gluetune.analysis.report.confidence import Claims
from gluetune.analysis.report.experts import Routed, Stretches, changes
from gluetune.analysis.report.rows import Row

_MOST_POINTS = 1000
_POINTS_ON_A_TREND = 60


@chart
def loss(axes: Axes, losses: Mapping[int, float]) -> None:
    points = np.array(list(losses.items()))

    def means(most: int) -> np.ndarray:
        return np.array([part.mean(axis=0) for part in np.array_split(points, min(most, len(points)))]).T

    if len(points) > _POINTS_ON_A_TREND:
        axes.plot(*means(_MOST_POINTS), color=BLUE, alpha=0.22, linewidth=0.8)
        axes.plot(*means(min(_POINTS_ON_A_TREND, len(points) // 4)), color=BLUE)
    else:
        axes.plot(*points.T, ".-", color=BLUE)
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@chart
def selection(axes: Axes, scores: Mapping[int, float], selected_step: int | None) -> None:
    axes.plot(list(scores), list(scores.values()), "o-", color=BLUE)
    if selected_step is not None and selected_step in scores:
        axes.plot(selected_step, scores[selected_step], "o", color=ORANGE, markersize=9)
    axes.set(xlabel="Step", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@chart
def expert_load(axes: Axes, steps: Mapping[int, Routed]) -> None:
    edges, load = Stretches.of(steps)
    load = 100 * load[: max(np.flatnonzero(load.any(axis=1)), default=0) + 1]  # Later slots were never used.
    rows = np.arange(len(load) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, load, cmap="Blues", vmin=0, vmax=load.max() or 100, rasterized=True)
    axes.figure.colorbar(mesh, label="Tokens taken (%)").outline.set_visible(False)
    axes.set(xlabel="Step", ylabel="Expert")
    axes.grid(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))


@chart
def experts_per_token(axes: Axes, steps: Mapping[int, Routed]) -> None:
    edges, load = Stretches.of(steps)
    axes.stairs(load.sum(axis=0), edges, baseline=None, color=BLUE, linewidth=1.5)
    for step in changes(steps):
        axes.axvline(step, linestyle="--", color=ORANGE, linewidth=1)
    axes.set(xlabel="Step", ylabel="Experts per token", ylim=(0, max(1.15 * load.sum(axis=0).max(), 1)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@chart
def reliability(axes: Axes, claims: Claims, stated: str, observed: str) -> None:
    bins = claims.bins()
    centres = [each.confidence for each in bins]
    shares = [100 * each.n / len(claims.stated) for each in bins]
    starts = [each.start for each in bins]
    axes.bar(starts, shares, bins[0].end - bins[0].start, align="edge", color="#e1e5ec", edgecolor="white")
    axes.plot([0, 1], [0, 100], "--", color=GREY, linewidth=1)
    lows, highs = np.array([each.interval for each in bins]).T
    axes.vlines(centres, lows, highs, color=BLUE, alpha=0.35, linewidth=2)
    axes.plot(centres, [each.accuracy for each in bins], "o-", color=BLUE, clip_on=False)
    axes.set(xlabel=stated, ylabel=observed, xlim=(0, 1), ylim=(0, 100))


@chart
def coverage(axes: Axes, claims: Claims) -> None:
    covered, accuracy = claims.coverage_curve()
    shown = _spread(len(covered))
    axes.plot(covered[shown], accuracy[shown], color=BLUE)
    labelled_at = 100.0
    for each in claims.thresholds():
        place = each.coverage, each.accuracy
        axes.plot(*place, "o", color=ORANGE, clip_on=False)
        if labelled_at - each.coverage > 8:  # Any nearer, and the labels would collide.
            axes.annotate(f"{each.confidence:g}", place, (3, 6), textcoords="offset points", color=ORANGE)
            labelled_at = each.coverage
    axes.set(xlabel="Coverage: rows answered (%)", ylabel="Accuracy on them (%)", xlim=(0, 100))
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 100])


@chart
def scatter(axes: Axes, rows: Sequence[Row]) -> None:
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    ends = [pairs.min(), pairs.max()]
    axes.plot(ends, ends, "--", color=GREY, linewidth=1)
    labels, predictions = pairs[_spread(len(pairs))].T
    axes.scatter(labels, predictions, s=14, color=BLUE, alpha=0.4, linewidths=0)
    axes.set(xlabel="Label", ylabel="Prediction")


@chart
def residuals(axes: Axes, rows: Sequence[Row]) -> None:
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    axes.hist(pairs[:, 1] - pairs[:, 0], bins=31, color=BLUE, edgecolor="white")
    axes.axvline(0, linestyle="--", color=GREY, linewidth=1)
    axes.set(xlabel="Prediction minus label", ylabel="Rows")


def _spread(n: int) -> list[int]:
    """Evenly spaced positions among `n`, few enough to keep the page small."""
    return np.linspace(0, n - 1, min(n, _MOST_POINTS)).round().astype(int).tolist()
