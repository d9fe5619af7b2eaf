"""Values as pages, tables and messages print them."""

from collections.abc import Iterator, Mapping
from typing import Any

from gluetune.analysis.intervals import Interval
from gluetune.tasks.task import Label


def figure(value: float | None, places: int = 2) -> str:
    return "–" if value is None else f"{value:,.{places}f}"


def span(interval: Interval | None, places: int = 2) -> str:
    return " to ".join(figure(end, places) for end in interval) if interval else "–"


def number(value: float) -> str:
    return f"{value:,.0f}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def names(label: Label) -> list[str]:
    if isinstance(label, tuple):
        return list(label)
    return [label if isinstance(label, str) else f"{label:,.6g}"]


def settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings by dotted name, without those that are not set."""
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
