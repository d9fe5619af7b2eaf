"""The page's charts, each as the data URI of an SVG image."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from gluetune.analysis.intervals import Interval
from gluetune.analysis.report.confidence import Claims
from gluetune.analysis.report.experts import Routed, Stretches, changes
from gluetune.analysis.report.rows import Row

_BLUE, _ORANGE, _GREY = "#2458b3", "#c2500f", "#5d6675"
_MOST_POINTS = 1000
_POINTS_ON_A_TREND = 60
_STYLE = {
    "figure.figsize": (4.8, 3.3),
    "figure.constrained_layout.use": True,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.parse_math": False,
    "text.color": _GREY,
    "axes.labelcolor": _GREY,
    "axes.edgecolor": "#c5cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "gluetune",  # Otherwise the ids are random, and one run gives different pages.
}

_Arguments = ParamSpec("_Arguments")


def _chart(draw: Callable[Concatenate[Axes, _Arguments], None]) -> Callable[_Arguments, str]:
    """Give `draw` its axes, whatever the caller's own Matplotlib settings, and return the image."""

    @wraps(draw)
    def image(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> str:
        with matplotlib.style.context(_STYLE, after_reset=True), io.BytesIO() as file:
            figure = Figure()
            draw(figure.add_subplot(), *arguments, **keywords)
            figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
            svg = file.getvalue()
        without_doctype = svg[svg.index(b"<svg") :]
        return "data:image/svg+xml;base64," + base64.b64encode(without_doctype).decode()

    return image


@_chart
def loss(axes: Axes, losses: Mapping[int, float]) -> None:
    points = np.array(list(losses.items()))

    def means(most: int) -> np.ndarray:
        return np.array([part.mean(axis=0) for part in np.array_split(points, min(most, len(points)))]).T

    if len(points) > _POINTS_ON_A_TREND:
        axes.plot(*means(_MOST_POINTS), color=_BLUE, alpha=0.22, linewidth=0.8)
        axes.plot(*means(min(_POINTS_ON_A_TREND, len(points) // 4)), color=_BLUE)
    else:
        axes.plot(*points.T, ".-", color=_BLUE)
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@_chart
def selection(axes: Axes, scores: Mapping[int, float], selected_step: int | None) -> None:
    axes.plot(list(scores), list(scores.values()), "o-", color=_BLUE)
    if selected_step is not None and selected_step in scores:
        axes.plot(selected_step, scores[selected_step], "o", color=_ORANGE, markersize=9)
    axes.set(xlabel="Step", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@_chart
def expert_load(axes: Axes, steps: Mapping[int, Routed]) -> None:
    edges, load = Stretches.of(steps)
    load = 100 * load[: max(np.flatnonzero(load.any(axis=1)), default=0) + 1]  # Later slots were never used.
    rows = np.arange(len(load) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, load, cmap="Blues", vmin=0, vmax=load.max() or 100, rasterized=True)
    axes.figure.colorbar(mesh, label="Tokens taken (%)").outline.set_visible(False)  # type: ignore[operator]
    axes.set(xlabel="Step", ylabel="Expert")
    axes.grid(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))


@_chart
def experts_per_token(axes: Axes, steps: Mapping[int, Routed]) -> None:
    edges, load = Stretches.of(steps)
    axes.stairs(load.sum(axis=0), edges, baseline=None, color=_BLUE, linewidth=1.5)
    for step in changes(steps):
        axes.axvline(step, linestyle="--", color=_ORANGE, linewidth=1)
    axes.set(xlabel="Step", ylabel="Experts per token", ylim=(0, max(1.15 * load.sum(axis=0).max(), 1)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


@_chart
def reliability(axes: Axes, claims: Claims, stated: str, observed: str) -> None:
    bins = claims.bins()
    centres = [each.confidence for each in bins]
    shares = [100 * each.n / len(claims.stated) for each in bins]
    starts = [each.start for each in bins]
    axes.bar(starts, shares, bins[0].end - bins[0].start, align="edge", color="#e1e5ec", edgecolor="white")
    axes.plot([0, 1], [0, 100], "--", color=_GREY, linewidth=1)
    lows, highs = np.array([each.interval for each in bins]).T
    axes.vlines(centres, lows, highs, color=_BLUE, alpha=0.35, linewidth=2)
    axes.plot(centres, [each.accuracy for each in bins], "o-", color=_BLUE, clip_on=False)
    axes.set(xlabel=stated, ylabel=observed, xlim=(0, 1), ylim=(0, 100))


@_chart
def coverage(axes: Axes, claims: Claims) -> None:
    covered, accuracy = claims.coverage_curve()
    shown = _spread(len(covered))
    axes.plot(covered[shown], accuracy[shown], color=_BLUE)
    labelled_at = 100.0
    for each in claims.thresholds():
        place = each.coverage, each.accuracy
        axes.plot(*place, "o", color=_ORANGE, clip_on=False)
        if labelled_at - each.coverage > 8:  # Any nearer, and the labels would collide.
            axes.annotate(f"{each.confidence:g}", place, (3, 6), textcoords="offset points", color=_ORANGE)
            labelled_at = each.coverage
    axes.set(xlabel="Coverage: rows answered (%)", ylabel="Accuracy on them (%)", xlim=(0, 100))
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 100])


@_chart
def scatter(axes: Axes, rows: Sequence[Row]) -> None:
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    ends = [pairs.min(), pairs.max()]
    axes.plot(ends, ends, "--", color=_GREY, linewidth=1)
    labels, predictions = pairs[_spread(len(pairs))].T
    axes.scatter(labels, predictions, s=14, color=_BLUE, alpha=0.4, linewidths=0)
    axes.set(xlabel="Label", ylabel="Prediction")


@_chart
def residuals(axes: Axes, rows: Sequence[Row]) -> None:
    pairs = np.array([(row.example.label, row.answer.prediction) for row in rows], dtype=float)
    axes.hist(pairs[:, 1] - pairs[:, 0], bins=31, color=_BLUE, edgecolor="white")
    axes.axvline(0, linestyle="--", color=_GREY, linewidth=1)
    axes.set(xlabel="Prediction minus label", ylabel="Rows")


@_chart
def score_by_cost(
    axes: Axes, points: Mapping[int, tuple[float, float, Interval | None]], cost: str, score: str
) -> None:
    """Each point is a cost, a score and its interval, and is drawn as its number."""
    costs = [spent for spent, _, _ in points.values()]
    if max(costs) > 10 * min(costs) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max(costs) < 300 * min(costs) else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.tick_params(which="minor", length=0)
        axes.margins(x=0.1)
    else:
        axes.set_xlim(0, 1.1 * max(costs) or 1)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if max(costs) >= 1e4 else "{x:,g}")
    for number, (spent, earned, interval) in points.items():
        if interval:
            axes.vlines(spent, *interval, color=_BLUE, alpha=0.35, linewidth=2)
        axes.plot(spent, earned, "o", color=_BLUE, markersize=14, markeredgecolor="white", clip_on=False)
        axes.text(spent, earned, str(number), color="white", size=8, ha="center", va="center_baseline")
    axes.set(xlabel=cost, ylabel=score)


def _spread(n: int) -> list[int]:
    """Evenly spaced positions among `n`, few enough to keep the page small."""
    return np.linspace(0, n - 1, min(n, _MOST_POINTS)).round().astype(int).tolist()
