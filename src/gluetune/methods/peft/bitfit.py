"""BitFit, which fine-tunes only the biases (Ben Zaken et al. 2022)."""

from typing import Any, get_args

import torch
from torch import Tensor, nn

from gluetune.core.forward import Layer, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.peft import BitFitOptions
from gluetune.methods.peft.site_names import LinearSite
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transformer import transformer_of


class AddedBias(nn.Module):
    """A trainable bias for a layer that has none, which is applied as an edit or as a forward hook."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, y: Tensor) -> Tensor:
        return (y + self.bias).to(y.dtype)

    def edit(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        return self(inner(x))

    def hook(self, _layer: nn.Module, _inputs: Any, y: Tensor) -> Tensor:
        return self(y)


class BitFit(Part):
    """Trains the biases. Where the blocks have none, as in T5 and Llama, it adds some that start at zero."""

    options: BitFitOptions

    def attach(self, model: Model) -> None:
        backbone, reduced = transformer_of(model), self.options.reduced
        self.added = nn.ModuleDict()
        for kind in ("query", "ffn_in") if reduced else get_args(LinearSite):
            for site, projection in backbone.sites(kind).items():
                # Training a fused QKV layer's bias would also move the keys and values, so one is added.
                if (reduced and projection.num_chunks > 1) or not _train_bias(projection.module):
                    backbone.edit(site, self._add(site_name(site), projection.shape[0]).edit)
        base = backbone.hf_model.base_model
        for path, module in base.named_modules():
            if not reduced or path.startswith("pooler"):
                _train_bias(module)
        if reduced:
            return
        norms = set(backbone.norms())
        in_blocks = (module for block in backbone.all_blocks() for module in block.modules())
        for index, norm in enumerate(module for module in in_blocks if module in norms):
            if not _train_bias(norm):
                norm.register_forward_hook(self._add(f"norm_{index}", len(norm.get_parameter("weight"))).hook)
        head: Any = backbone.hf_model.get_output_embeddings()
        if head is not None and not _train_bias(head) and self.added:
            head.register_forward_hook(self._add("vocabulary", head.out_features).hook)

    def _add(self, name: str, width: int) -> AddedBias:
        self.added[name] = bias = AddedBias(width)
        return bias


def _train_bias(layer: nn.Module) -> bool:
    """Unfreeze the layer's bias, and return whether it has one.

    It goes by attribute, because parameter names such as `relative_attention_bias` mislead.
    """
    bias = getattr(layer, "bias", None)
    if not isinstance(bias, nn.Parameter):
        return False
    bias.requires_grad_(True)
    return True
