"""LoRA, low-rank adaptation (Hu et al. 2021)."""

import math
from collections.abc import Collection, Iterable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gluetune.backbones.dropout import Dropout
from gluetune.core.forward import Layer, TokenwiseEdit, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.sites import chosen_sites, site_name


class LowRankUpdate(TokenwiseEdit):
    """Edits a linear layer to `W x + b + (α / r) B A dropout(x)`. A is `[r, inputs]`, B `[outputs, r]`."""

    def __init__(self, projection: Projection, options: LoraOptions) -> None:
        super().__init__()
        outputs, inputs = projection.shape
        bound = inputs**-0.5
        self.a = nn.Parameter(torch.empty(options.rank, inputs).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(outputs, options.rank))
        self.dropout = Dropout(options.dropout)
        self.scale = options.alpha / options.rank
        self.projection = projection
        self.merged = False

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        if self.merged:
            return inner(x)
        base, reduced = inner(x), linear(self.dropout(x) if self.dropout.p else x, self.a)
        # DP-SGD and substitution know B only as the weight of a linear layer.
        if x.ndim != 2 or torch.overrides.has_torch_function((x,)):
            return torch.add(base, linear(reduced, self.b), alpha=self.scale)
        return torch.addmm(base, reduced, self.b.T, alpha=self.scale)


class Lora(Part):
    """Trains a low-rank update beside each chosen linear layer.

    A starts uniform in ±1/√inputs, as in the authors' code. Their paper draws it from a Gaussian.
    """

    options: LoraOptions

    def attach(self, model: Model) -> None:
        self.updates = nn.ModuleDict()
        self._delegated: list[nn.Module] = []
        sites = chosen_sites(model, self.options.sites, "lora.sites")
        depths = {site.stack: site.layer + 1 for site in sorted(sites)}
        for site, projection in sites.items():
            if depths[site.stack] - site.layer > math.ceil(self.options.upper * depths[site.stack]):
                continue
            self.updates[site_name(site)] = update = LowRankUpdate(projection, self.options)
            model.backbone.edit(site, update)

    def delegate(self, layers: Collection[nn.Module], successors: Iterable[nn.Module]) -> None:
        """Drop the updates of `layers`, which another part replaces with `successors`.

        The successors still count among `factors`, so they follow a schedule such as RoLoRA's.
        """
        for name, update in list(self.updates.items()):
            if isinstance(update, LowRankUpdate) and update.projection.module in layers:
                del self.updates[name]
        self._delegated += successors

    def factors(self, name: Literal["a", "b"]) -> list[nn.Parameter]:
        """Return the A or the B matrix of every update, including the delegated ones."""
        return [update.get_parameter(name) for update in (*self.updates.values(), *self._delegated)]

    @torch.no_grad()
    def merge(self, model: Model) -> bool:
        for update in self.modules():
            if isinstance(update, LowRankUpdate) and not update.merged:
                projection = update.projection
                projection.assign(projection.weight.add(update.b @ update.a, alpha=update.scale))
                update.merged = True
                model.backbone.mark_altered(projection.module.weight)
        return True
