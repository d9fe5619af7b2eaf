"""Full fine-tuning."""

from gluetune.core.interfaces import Part
from gluetune.core.model import Model


class Full(Part):
    """Trains every weight of the backbone."""

    def attach(self, model: Model) -> None:
        model.backbone.requires_grad_(True)
