"""A part that trains one gain for every feed-forward layer."""

import torch

from gluetune.extend import Options, Part, Spec, register


class GainOptions(Options):
    start: float = 0.5
    """The gain's first value."""


class Gain(Part):
    def attach(self, model):
        self.gain = torch.nn.Parameter(torch.tensor(self.options.start))
        for site in model.backbone.sites("ffn_out"):
            model.backbone.edit(site, lambda inner, x, where: inner(x) * self.gain)


register(Spec(name="gain", slot="part", build=Gain, options=GainOptions, has={"trains"}))
