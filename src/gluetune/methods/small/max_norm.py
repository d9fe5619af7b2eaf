"""The constraint on the last layer of Kim's CNN."""

from typing import cast

import torch

from gluetune.core.forward import Clock
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.small.head import WordHead
from gluetune.methods.small.options import MaxNormOptions


class MaxNorm(Part):
    options: MaxNormOptions

    @torch.no_grad()
    def after(self, model: Model, clock: Clock, forget: object) -> None:
        for readout in model.readouts.values():
            if (weight := cast(WordHead, readout).layer.weight).requires_grad:
                weight.renorm_(2, 0, self.options.norm)
