"""An example plug-in that adds a loss term: R-Drop's consistency regularisation.

gluetune train example/tickets --plugin examples/r_drop.py --method lora+r-drop
"""

from torch import Tensor

from gluetune.extend import Model, Options, Part, Pass, Spec, register


class RDropOptions(Options):
    weight: float = 1.0
    """α, the weight of the KL divergence."""


class RDrop(Part):
    """R-Drop (Liang et al. 2021): two passes under different dropout masks should agree."""

    def term(self, model: Model, run: Pass) -> Tensor:
        """Return, per example, a second pass's task loss plus the KL divergence between the passes."""
        # `dropout` seeds the masks, so a different value gives different masks.
        other = model(run.batch, dropout=run.dropout + 1)
        gap = model.readout.answer.divergence(run.scores, other.scores)
        return model.readout.loss(other) + self.options.weight * gap / 2


register(Spec(name="r-drop", slot="term", build=RDrop, options=RDropOptions, needs={"gradients"}))
