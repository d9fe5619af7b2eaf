from gluetune.core.interfaces import Part
from gluetune.core.model import Model


class Quick(Part):
    """A row that is read once cannot be overfitted, so dropout would only cost time and add noise."""

    def attach(self, model: Model) -> None:
        model.backbone.turn_off_dropout()
