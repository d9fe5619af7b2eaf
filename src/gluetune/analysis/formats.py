"""Formats values for pages, tables and messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from gluetune.analysis.intervals import Interval
from gluetune.tasks.task import Label


def figure(value: float | None, places: int = 2) -> str:
    """Format a number with thousands separators, or as a dash if it is None."""
    return "–" if value is None else f"{value:,.{places}f}"


def span(interval: Interval | None, places: int = 2) -> str:
    """Format an interval as `1.00 to 2.00`, or as a dash if it is None."""
    return " to ".join(figure(end, places) for end in interval) if interval else "–"


def number(value: float) -> str:
    return f"{value:,.0f}"


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, whichever suits its length."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def sentence(phrase: str) -> str:
    """Give a phrase a capital letter and a full stop."""
    return f"{phrase[0].upper()}{phrase[1:]}."


def names(label: Label) -> list[str]:
    """Return a label as a list of texts: one for a class or a number, and one per label of a set."""
    if isinstance(label, tuple):
        return list(label)
    return [label if isinstance(label, str) else f"{label:,.6g}"]


def settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flatten nested settings into pairs of a dotted name and a text, skipping those that are not set."""
    for name, value in values.items():
        match value:
            case None | []:
                continue
            case dict() if value:
                yield from settings(value, f"{prefix}{name}.")
            case dict() | True:
                yield prefix + name, "yes"
            case False:
                yield prefix + name, "no"
            case list():
                yield prefix + name, ", ".join(map(str, value))
            case _:
                yield prefix + name, f"{value:g}" if isinstance(value, float) else str(value)
