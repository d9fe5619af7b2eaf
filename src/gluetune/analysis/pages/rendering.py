"""Renders HTML templates, and the Matplotlib charts that are embedded in them."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gluetune.analysis.formats import duration, figure, names, number, settings, span

BLUE, ORANGE, GREY = "#2458b3", "#c2500f", "#5d6675"
_STYLE = {
    "figure.figsize": (4.8, 3.3),
    "figure.constrained_layout.use": True,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.parse_math": False,
    "text.color": GREY,
    "axes.labelcolor": GREY,
    "axes.edgecolor": "#c5cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "gluetune",  # Otherwise the ids are random, and one run gives different pages.
}

_Arguments = ParamSpec("_Arguments")
_FILTERS = (duration, figure, names, number, settings, span)


def chart(draw: Callable[Concatenate[Axes, _Arguments], None]) -> Callable[_Arguments, str]:
    """Decorate a function that draws on Matplotlib axes, so that it returns the data URI of an SVG image.

    The decorated function is called without `axes`. The caller's Matplotlib settings have no effect on it.
    """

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


def fill(package: str, template: str, /, **values: Any) -> str:
    """Render a Jinja template of `package` with every value escaped.

    The template may also use this package's page frame, macros and filters.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in _FILTERS}
    return environment.get_template(template).render(values)
