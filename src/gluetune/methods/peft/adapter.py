"""Adapter tuning (Houlsby et al. 2019)."""

from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.peft import AdapterOptions
from gluetune.methods.peft.bottleneck import Bottleneck, adapt_sublayers
from gluetune.methods.transformer import transformer_of

_WIDTH, _T5_REDUCTION = 64, 32


class Adapter(Part):
    """Adds a bottleneck after each block's attention and feed-forward layers, and also trains the norms."""

    options: AdapterOptions

    def attach(self, model: Model) -> None:
        on_t5 = transformer_of(model).family.text_to_text

        def bottleneck(inputs: int) -> Bottleneck:
            usual = max(1, inputs // _T5_REDUCTION) if on_t5 else _WIDTH
            return Bottleneck(inputs, self.options.width or usual, activation=self.options.activation)

        self.adapters = adapt_sublayers(model, bottleneck)
        for norm in model.backbone.norms():
            norm.requires_grad_(True)
