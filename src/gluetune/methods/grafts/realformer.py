"""RealFormer (He et al. 2021)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock, Layer, Where
from gluetune.core.interfaces import Findings, Part
from gluetune.core.model import Model
from gluetune.methods.grafts import RealFormerOptions, graft_notice

# At the usual rate of `full` this is 1e-3, which lets α get somewhere in one fine-tuning.
_SHARE_OF_RATE = 30.0


class RealFormer(Part):
    """`R_l = S_l + α_l·R_{l−1}`, before masking. The paper's α is 1 throughout pretraining."""

    options: RealFormerOptions

    def attach(self, model: Model) -> None:
        sites = model.backbone.sites("scores")
        zeros = torch.zeros(len(sites) - 1)
        self.alpha: Tensor = nn.Parameter(zeros) if self.options.alpha == "learned" else nn.Buffer(zeros)
        for site in sites:
            model.backbone.edit(site, self._carry)

    def _carry(self, inner: Layer, scores: Tensor, where: Where) -> Tensor:
        total = inner(scores)
        if layer := where.site.layer:
            total = total + self.alpha[layer - 1] * where.run.notes[self][layer - 1]
        where.note(self, total)
        return total

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), _SHARE_OF_RATE)

    def after(self, model: Model, clock: Clock, forget: object) -> None:
        if self.options.alpha == "ramp":
            # It never falls, so a run that goes on from another keeps what that one adapted to.
            self.alpha.clamp_(min=min(1.0, 2 * (clock.step + 1) / clock.total))

    def report(self, model: Model, findings: Findings) -> None:
        findings.figures["realformer"] = {"alpha": self.alpha.tolist()}
        findings.warnings.append(graft_notice("realformer"))
