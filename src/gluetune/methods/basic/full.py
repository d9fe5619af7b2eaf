from gluetune.core.interfaces import Part
from gluetune.core.model import Model


class Full(Part):
    """Every weight of the backbone trains."""

    def attach(self, model: Model) -> None:
        model.backbone.requires_grad_(True)
