"""What the quantisers share: they stand in for linear layers, under any other edit."""

from functools import partial
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import linear

from gluetune.core.forward import Layer, Site, Where, widened
from gluetune.core.interfaces import Part, Projection
from gluetune.core.model import Model
from gluetune.methods.peft.site_names import LinearSite
from gluetune.methods.quantised.rounding import Ranges, affine

_AFFINE_DECAY = 0.99


class Quantiser(Part):
    """The heads, and any embeddings of positions and segments, stay in floating point."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return get_args(LinearSite)

    def attach(self, model: Model) -> None:
        self.sites = {site: own for kind in self.kinds for site, own in model.backbone.sites(kind).items()}
        self.place = {site: at for at, site in enumerate(self.sites)}
        for site, projection in self.sites.items():
            model.backbone.edit(site, partial(self._stand_in, projection))

    def _stand_in(self, projection: Projection, _: Layer, x: Tensor, where: Where) -> Tensor:
        return self.product(widened(x), widened(projection.weight), projection.bias, where)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        raise NotImplementedError


class AffineQuantiser(Quantiser):
    """Activations take eight bits within a moving range, so a prediction does not depend on its batch."""

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.ranges = Ranges(len(self.sites), _AFFINE_DECAY)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        low, high = self.ranges.follow(
            self.place[where.site], torch.stack(x.detach().aminmax(dim=1), 1), where
        )
        return linear(affine(x, low, high, 8), self.rounded(weight, where.site), bias)

    def rounded(self, weight: Tensor, site: Site) -> Tensor:
        return affine(weight, *weight.detach().aminmax(), 8)
