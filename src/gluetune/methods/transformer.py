"""For the parts that need more of a transformer than every backbone has."""

from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model


def transformer_of(model: Model) -> Transformer:
    """A part that calls this declares a need that only a transformer meets, such as `sites`."""
    assert isinstance(model.backbone, Transformer)
    return model.backbone
