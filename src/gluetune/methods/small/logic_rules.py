"""Harnessing a network with a logic rule (Hu et al. 2016). The student predicts."""

import re
from dataclasses import replace
from unicodedata import normalize

import torch
from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.small.options import LogicOptions


class LogicRules(Part):
    """`(1 − π)·CE(y, p) + π·CE(q, p)`, with `q ∝ p·exp(C·λ·p(·|B))` for "A but B", and q = p otherwise.

    The authors' code adds the rule twice. The second term is here a KL, which has the same gradient.
    """

    options: LogicOptions

    def weigh(self, model: Model, run: Pass) -> float:
        return self.options.decay ** (model.clock.step / model.clock.steps_per_epoch)

    def term(self, model: Model, run: Pass) -> Tensor:
        gap = model.readout.answer.distance(run.scores, self.ruled(model, run))
        return (1 - self.weigh(model, run)) * gap

    @torch.no_grad()
    def ruled(self, model: Model, run: Pass) -> Tensor:
        """The scores of q."""
        field = model.readout.task.fields[0]
        word = "|".join(re.escape(normalize(form, self.options.word)) for form in ("NFC", "NFD"))
        rule = re.compile(rf"\S\s+(?:{word})\s+(\S.*)", re.I | re.S)
        clauses = {
            at: replace(row, fields={**row.fields, field: found[1]}, parse=None)
            for at, row in enumerate(run.batch.examples)
            if not row.spans and (found := rule.search(row.fields[field]))
        }
        scores = run.scores.clone()
        if clauses:
            batch = model.batch(model.readout.encode(list(clauses.values())))
            scores[list(clauses)] += self.options.strength * model(batch).scores.softmax(-1)
        return scores
