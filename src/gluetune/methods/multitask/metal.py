"""The slice heads of Snorkel MeTaL's GLUE entry. Its model of weak labels plays no part in that."""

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
    """Adds `Σ_s` of the mean loss of slice s's own head over its members. Those heads never predict."""

    options: MetalOptions

    def attach(self, model: Model) -> None:
        self._rules = [_rule(word) for word in self.options.slices]
        self.heads = nn.ModuleList(
            nn.ModuleList(deepcopy(cast(nn.Linear, readout.layer)).requires_grad_() for _ in self._rules)
            for readout in model.readouts.values()
        )

    def term(self, model: Model, run: Pass) -> Tensor | float:
        batch, readout = run.batch, model.readout
        texts = [" ".join(row.fields.values()) for row in batch.examples]
        heads = cast(nn.ModuleList, self.heads[list(model.readouts).index(batch.task)])
        total: Tensor | float = 0.0
        for rule, head in zip(self._rules, heads, strict=True):
            if members := [at for at, text in enumerate(texts) if rule.search(text)]:
                scores = functional_call(readout, dict(head.named_parameters("layer")), (run.outputs, batch))
                total = total + readout.answer.loss(scores, batch.columns["gold"])[members].mean()
        return total


def _rule(word: str) -> re.Pattern[str]:
    """An entry with an apostrophe, such as n't, may be the end of a word."""
    start = "" if "'" in word else r"\b"
    return re.compile(start + re.escape(word).replace("'", "['’]") + r"\b", re.IGNORECASE)
