"""Find the linear layers that an option names, and name the modules that are added to them."""

from collections.abc import Iterable
from typing import get_args

from gluetune.core.forward import Site
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.errors import UsageError
from gluetune.methods.peft.site_names import LinearSite


def site_name(site: Site) -> str:
    """Return the name that a site has in saved weights, such as `main_0_query`."""
    return f"{site.stack}_{site.layer}_{site.kind}"


def chosen_sites(model: Model, kinds: Iterable[str], option: str) -> dict[Site, Projection]:
    """Return the layers of all those `kinds`, or refuse `option` if the model lacks one of the kinds."""
    chosen: dict[Site, Projection] = {}
    for kind in kinds:
        if not (sites := model.backbone.sites(kind)):
            present = ",".join(filter(model.backbone.sites, get_args(LinearSite)))
            raise UsageError(
                "bad_option",
                f"{option} names {kind}, and this model has no such layer. Choose from {present}.",
            )
        chosen |= sites
    return chosen
