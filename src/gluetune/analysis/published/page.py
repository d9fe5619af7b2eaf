"""The table as one HTML page, which loads nothing and runs only the script that sorts it."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gluetune.analysis.pages.drawing import BLUE, GREY, ORANGE, chart
from gluetune.analysis.pages.templating import fill
from gluetune.analysis.published.entries import Entry
from gluetune.analysis.published.standing import UNSHARED, Group

_MARKS = {
    "validation": ("o", BLUE),
    "test": ("s", "#1b8a6b"),
    "sst-test": ("^", "#8a4fb8"),
    "half-validation": ("D", "#a07a00"),
}


def render(entries: Sequence[Entry], groups: Sequence[Group]) -> str:
    script = files(__package__).joinpath("templates", "sorting.js").read_text(encoding="utf-8")
    sections = []
    for task in dict.fromkeys(entry.task for entry in entries):
        own = [entry for entry in entries if entry.task == task]
        dated = [entry for entry in own if entry.year and entry.split in _MARKS]
        lines = [entry for entry in own if dated and _is_line(entry, dated[0].metric)]
        sections.append(
            {
                "task": task,
                "entries": own,
                "groups": [group for group in groups if group.task == task],
                "chart": _by_year(dated, lines) if dated else None,
                "left_out": len(own) - len(dated) - len(lines),
            }
        )
    return fill(
        __package__,
        "published.html",
        sections=sections,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _is_line(entry: Entry, metric: str) -> bool:
    return entry.kind != "published" and entry.metric == metric and entry.split not in UNSHARED


@chart
def _by_year(axes: Axes, dated: Sequence[Entry], lines: Sequence[Entry]) -> None:
    """People and the user's runs have no year, so they are lines across the chart."""
    axes.figure.set_figwidth(7.6)  # type: ignore[union-attr]
    splits = [split for split in _MARKS if any(entry.split == split for entry in dated)]
    for place, split in enumerate(splits):
        shift = 0.14 * (place - (len(splits) - 1) / 2)  # Side by side, so that one hides no other.
        points = [(entry.year + shift, entry.score) for entry in dated if entry.year and entry.split == split]
        marker, colour = _MARKS[split]
        years, scores = zip(*points, strict=True)
        axes.scatter(years, scores, s=22, marker=marker, color=colour, alpha=0.7, linewidths=0, label=split)
    for kind, name, colour, style in (("human", "people", GREY, "--"), ("run", "yours", ORANGE, "-")):
        for place, entry in enumerate(each for each in lines if each.kind == kind):
            axes.axhline(
                entry.score, color=colour, linestyle=style, linewidth=1, label=None if place else name
            )
    known = [entry.year for entry in dated if entry.year]
    axes.set(xlabel="Year", ylabel="Score", xlim=(min(known) - 1, max(known) + 1))
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.ticklabel_format(useOffset=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
