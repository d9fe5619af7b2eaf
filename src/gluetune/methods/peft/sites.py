"""Choosing a backbone's linear layers, and naming what is put at them."""

from collections.abc import Iterable

from gluetune.core.forward import Site
from gluetune.core.interfaces import Projection
from gluetune.core.model import Model
from gluetune.errors import UsageError


def site_name(site: Site) -> str:
    """As it stands in a run's saved weights."""
    return f"{site.stack}_{site.layer}_{site.kind}"


def chosen_sites(model: Model, kinds: Iterable[str], option: str) -> dict[Site, Projection]:
    """Every site of the `kinds` that `option` names."""
    chosen: dict[Site, Projection] = {}
    for kind in kinds:
        if not (sites := model.backbone.sites(kind)):
            raise UsageError("bad_option", f"{option} names {kind}, and this model has no such layer.")
        chosen |= sites
    return chosen
