"""Render the pages' Jinja templates, with every value escaped."""

from datetime import datetime
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from gluetune.board import deadlines
from gluetune.board.client import next_steps
from gluetune.board.schemas import MAX_LINK, MAX_NAME, Rules


def _figure(value: float | None) -> str:
    """Format a score with two decimals, or with three significant digits if it is very small or large."""
    if value is None:
        return "–"
    # An error has the label's unit, so it may be of any size.
    return f"{value:.2f}" if value == 0 or 0.1 <= abs(value) < 1e6 else f"{value:.3g}"


def _short_time(moment: datetime, zone: str) -> str:
    local = deadlines.in_zone(moment, zone)
    return f"{local.day} {local:%b %H:%M}"


def _time_left(moment: datetime) -> str:
    """Return the time until `moment` in its two largest units, such as `2 days 3 hours`."""
    minutes = int((moment - deadlines.now()).total_seconds() // 60)
    counts = {"day": minutes // 1440, "hour": minutes // 60 % 24, "minute": minutes % 60}
    words = [f"{count} {unit}{'s' * (count != 1)}" for unit, count in counts.items() if count]
    return " ".join(words[:2]) if minutes > 0 else "under a minute"


_TEMPLATES = Environment(
    loader=PackageLoader("gluetune.board.server"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"MAX_NAME": MAX_NAME, "MAX_LINK": MAX_LINK, "next_steps": next_steps}
_TEMPLATES.filters |= {
    "short_time": _short_time,
    "thousands": "{:,}".format,
    "figure": _figure,
    "megabytes": lambda size: f"{size / 1e6:,g} MB",
    "format_time": deadlines.format_time,
    "time_left": _time_left,
}


def render(
    request: Request,
    template: str,
    *,
    status: HTTPStatus = HTTPStatus.OK,
    rules: Rules | None = None,
    **more: Any,
) -> HTMLResponse:
    """Return a page from `template`, given the values that every page needs and those in `more`."""
    page = _TEMPLATES.get_template(template).render(
        title=request.app.title,
        root="../" * (request.url.path.count("/") - 1) or "./",
        address=str(request.base_url).rstrip("/"),
        status=status,
        rules=rules,
        **more,
    )
    return HTMLResponse(page.encode(errors="replace"), status)
