"""A comparison as one HTML page that loads nothing and runs nothing.

The forest plots are drawn by the template, in the rows of the tables. The cost charts show each arm as a
number. So users' text is never set by Matplotlib.
"""

from collections.abc import Iterable, Iterator, Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from gluetune.analysis.comparison import tables
from gluetune.analysis.comparison.results import Comparison
from gluetune.analysis.intervals import Interval
from gluetune.analysis.pages.drawing import BLUE, chart
from gluetune.analysis.pages.templating import fill

_COSTS = {
    "seconds": "Time (s)",
    "peak_memory_mb": "Peak memory (MB)",
    "trained_values": "Trained values",
    "epsilon": "Privacy spent (ε)",
}
#: The share of a forest plot's width, on each side, that is left for the outermost labels.
_MARGIN = 6


class Axis:
    """The scale of a forest plot."""

    def __init__(self, values: Iterable[float]) -> None:
        every = list(values)
        low, high = min(every), max(every)
        if high - low <= 1e-9:
            low, high = low - 1, high + 1
        # Adding 0 turns -0.0 into 0.0.
        self.ticks = [round(float(tick), 12) + 0 for tick in MaxNLocator(4).tick_values(low, high)]

    def at(self, value: float) -> str:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return f"{_MARGIN + (100 - 2 * _MARGIN) * share:.2f}%"


def page(comparison: Comparison) -> str:
    sections = [
        {
            "own": own,
            "label": tables.label(own.heading),
            "scores": Axis(
                value for each in own.standings for value in (*each.scores, *(each.interval or ()))
            ),
            "gaps": Axis(
                [0, *(end for pair in own.pairs for end in pair.interval or [pair.difference or 0])]
            ),
            "charts": list(_cost_charts(own)),
        }
        for own in tables.sections(comparison)
    ]
    return fill(
        __package__,
        "comparison.html",
        comparison=comparison,
        overview=tables.overview(comparison),
        sections=sections,
        warnings=tables.other_warnings(comparison),
    )


def _cost_charts(section: tables.Section) -> Iterator[tuple[str, str]]:
    """One for each cost that is known for at least two arms."""
    metric = "Score" if section.heading.mean_of else f"Score: {section.heading.metric}"
    for key, title in _COSTS.items():
        points = {
            number: (spent, each.score, each.interval)
            for number, each in enumerate(section.standings, 1)
            if (spent := getattr(each.cost, key)) is not None
        }
        if len(points) > 1:
            yield _score_by_cost(points, title, metric), f"Score against {title[0].lower()}{title[1:]}"


@chart
def _score_by_cost(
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
            axes.vlines(spent, *interval, color=BLUE, alpha=0.35, linewidth=2)
        axes.plot(spent, earned, "o", color=BLUE, markersize=14, markeredgecolor="white", clip_on=False)
        axes.text(spent, earned, str(number), color="white", size=8, ha="center", va="center_baseline")
    axes.set(xlabel=cost, ylabel=score)
