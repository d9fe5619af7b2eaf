"""Render the pages' Jinja templates, with every value escaped."""

import re
from datetime import datetime
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gluetune.board import deadlines
from gluetune.board.client import next_steps
from gluetune.board.schemas import MAX_LINK, MAX_NAME, ROWS_TO_GAIN, Rules, format_gain, is_unbeatable


def _figure(value: float | None) -> str:
    """Format a score with two decimals, or with three significant digits if it is very small or large."""
    if value is None:
        return "–"
    # An error has the label's unit, so it may be of any size.
    return f"{value:.2f}" if value == 0 or 0.1 <= abs(value) < 1e6 else f"{value:.3g}"


def _short_time(moment: datetime, zone: str) -> str:
    local = deadlines.in_zone(moment, zone)
    return f"{local.day} {local:%b %H:%M}"


def _with_code(message: str) -> Markup:
    """Escape a message, and set the words that it has between backticks as code."""
    return Markup(re.sub(r"`(\w+)`", r"<code>\1</code>", str(escape(message))))


_TEMPLATES = Environment(
    loader=PackageLoader("gluetune.board.server"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "MAX_NAME": MAX_NAME,
    "MAX_LINK": MAX_LINK,
    "is_unbeatable": is_unbeatable,
    "next_steps": next_steps,
    "ROWS_TO_GAIN": ROWS_TO_GAIN,
}
_TEMPLATES.filters |= {
    "short_time": _short_time,
    "least_gain": lambda rules: format_gain(rules.least_gain, rules.higher_is_better),
    "with_code": _with_code,
    "thousands": "{:,}".format,
    "figure": _figure,
    "megabytes": lambda size: f"{size / 1e6:,g} MB",
    "format_time": deadlines.format_time,
    "time_left": deadlines.time_left,
    "format_wait": deadlines.format_wait,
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
