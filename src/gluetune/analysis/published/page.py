"""Renders the published results as one self-contained HTML page, whose only script sorts the tables."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gluetune.analysis.pages.rendering import BLUE, GREY, ORANGE, chart, fill
from gluetune.analysis.published.ranking import VAGUE_SPLITS, ComparableGroup
from gluetune.analysis.published.rows import ResultRow

_MARKERS = {
    "validation": ("o", BLUE),
    "test": ("s", "#1b8a6b"),
    "sst-test": ("^", "#8a4fb8"),
    "half-validation": ("D", "#a07a00"),
}


def render(rows: Sequence[ResultRow], groups: Sequence[ComparableGroup]) -> str:
    """Return the HTML page, with a chart and a table for each task."""
    script = files(__package__).joinpath("templates", "sorting.js").read_text(encoding="utf-8")
    sections = []
    for task in dict.fromkeys(row.task for row in rows):
        on_task = [row for row in rows if row.task == task]
        dated = [row for row in on_task if row.year and row.split in _MARKERS]
        lines = [row for row in on_task if dated and _is_line(row, dated[0].metric)]
        sections.append(
            {
                "task": task,
                "rows": on_task,
                "groups": [group for group in groups if group.task == task],
                "chart": _scores_by_year(dated, lines) if dated else None,
                "left_out": len(on_task) - len(dated) - len(lines),
            }
        )
    return fill(
        __package__,
        "published.html",
        sections=sections,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _is_line(row: ResultRow, metric: str) -> bool:
    """Return whether a row is drawn as a horizontal line: a comparable human baseline or user's run."""
    return row.kind != "published" and row.metric == metric and row.split not in VAGUE_SPLITS


@chart
def _scores_by_year(axes: Axes, dated: Sequence[ResultRow], lines: Sequence[ResultRow]) -> None:
    """Plot published scores by year. Human baselines and the user's runs are horizontal lines."""
    axes.figure.set_figwidth(7.6)  # type: ignore[union-attr]
    splits = [split for split in _MARKERS if any(row.split == split for row in dated)]
    for place, split in enumerate(splits):
        shift = 0.14 * (place - (len(splits) - 1) / 2)  # Side by side, so that one hides no other.
        points = [(row.year + shift, row.score) for row in dated if row.year and row.split == split]
        marker, colour = _MARKERS[split]
        years, scores = zip(*points, strict=True)
        axes.scatter(years, scores, s=22, marker=marker, color=colour, alpha=0.7, linewidths=0, label=split)
    for kind, name, colour, style in (("human", "people", GREY, "--"), ("run", "yours", ORANGE, "-")):
        for place, row in enumerate(each for each in lines if each.kind == kind):
            label = name if place == 0 else None
            axes.axhline(row.score, color=colour, linestyle=style, linewidth=1, label=label)
    known = [row.year for row in dated if row.year]
    axes.set(xlabel="Year", ylabel="Score", xlim=(min(known) - 1, max(known) + 1))
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.ticklabel_format(useOffset=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
