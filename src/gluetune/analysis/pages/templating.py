"""Filling in a page's template. Everything is escaped."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from gluetune.analysis.formats import duration, figure, names, number, settings, span

_FILTERS = (duration, figure, names, number, settings, span)


def fill(package: str, template: str, /, **values: Any) -> str:
    """`template` is one of `package`'s. It may also use the shared frame, macros and filters."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in _FILTERS}
    return environment.get_template(template).render(values)
