"""RealFormer: residual attention (He et al. 2021).

Block l attends by `softmax(R_l + mask)` with `R_l = S_l + α_l·R_{l−1}`, where S_l are its raw attention
scores. The paper pretrains with α = 1. Here α starts at 0, so that training begins from the pretrained model,
and is then learned or ramped up to 1.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock, Layer, Where
from gluetune.core.interfaces import Findings, Part
from gluetune.core.model import Model
from gluetune.methods.grafts import RealFormerOptions, graft_notice

# With the default learning rate of `full`, α learns at 1e-3, which is enough to move it in one run.
_ALPHA_LR_MULTIPLIER = 30.0


class RealFormer(Part):
    """Adds each block's attention scores, times α, to those of the next block."""

    options: RealFormerOptions

    def attach(self, model: Model) -> None:
        sites = model.backbone.sites("scores")
        zeros = torch.zeros(len(sites) - 1)
        self.alpha: Tensor = nn.Parameter(zeros) if self.options.alpha == "learned" else nn.Buffer(zeros)
        for site in sites:
            model.backbone.edit(site, self._add_residual)

    def _add_residual(self, inner: Layer, scores: Tensor, where: Where) -> Tensor:
        """Return this block's scores plus α times the previous block's, and keep them for the next block."""
        total = inner(scores)
        if layer := where.site.layer:
            total = total + self.alpha[layer - 1] * where.run.notes[self][layer - 1]
        where.note(self, total)
        return total

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), _ALPHA_LR_MULTIPLIER)

    def after(self, model: Model, clock: Clock, forget: object) -> None:
        if self.options.alpha == "ramp":
            # α never falls, so a warm start keeps the value that the earlier run adapted to.
            self.alpha.clamp_(min=min(1.0, 2 * (clock.step + 1) / clock.total))

    def report(self, model: Model, findings: Findings) -> None:
        findings.figures["realformer"] = {"alpha": self.alpha.tolist()}
        findings.warnings.append(graft_notice("realformer"))
