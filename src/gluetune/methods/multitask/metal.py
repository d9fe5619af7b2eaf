"""The slice heads of Snorkel MeTaL's GLUE entry.

A slice is a subset of hard examples that a rule picks out, such as those that contain "but". Each slice has
an extra head on the shared encoder, which trains on the slice's members alone:

    loss = CE_main + Σ_s (mean CE_s over the members of slice s)

Only the main head predicts. MeTaL's label model for weak supervision plays no part here.
"""

import re
from copy import deepcopy
from typing import cast

from torch import Tensor, nn
from torch.func import functional_call

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.multitask import MetalOptions


class Metal(Part):
    """Trains a copy of each task's head on every slice, and adds the copies' losses to the task loss."""

    options: MetalOptions

    def attach(self, model: Model) -> None:
        self._patterns = [_slice_pattern(word) for word in self.options.slices]
        self.heads = nn.ModuleList(
            nn.ModuleList(deepcopy(cast(nn.Linear, readout.layer)).requires_grad_() for _ in self._patterns)
            for readout in model.readouts.values()
        )

    def term(self, model: Model, run: Pass) -> Tensor | float:
        batch, readout = run.batch, model.readout
        texts = [" ".join(row.fields.values()) for row in batch.examples]
        heads = cast(nn.ModuleList, self.heads[list(model.readouts).index(batch.task)])
        total: Tensor | float = 0.0
        for pattern, head in zip(self._patterns, heads, strict=True):
            if members := [index for index, text in enumerate(texts) if pattern.search(text)]:
                scores = functional_call(readout, dict(head.named_parameters("layer")), (run.outputs, batch))
                total = total + readout.answer.loss(scores, batch.columns["gold"])[members].mean()
        return total


def _slice_pattern(word: str) -> re.Pattern[str]:
    """Return a pattern that finds `word` as a whole word, or as an ending if it has an apostrophe (n't)."""
    start = "" if "'" in word else r"\b"
    return re.compile(start + re.escape(word).replace("'", "['’]") + r"\b", re.IGNORECASE)
