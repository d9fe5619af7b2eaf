"""Typed access to the backbone, for methods that work only on transformers."""

from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model


def transformer_of(model: Model) -> Transformer:
    """Return the model's backbone as a `Transformer`.

    The calling method must declare a need that only a transformer meets, such as the trait `layers`.
    """
    assert isinstance(model.backbone, Transformer)
    return model.backbone
