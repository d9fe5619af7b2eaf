"""Harnessing a neural network with a logic rule (Hu et al. 2016).

The rule says that in "A but B", clause B decides. It turns the student p into a teacher
`q ∝ p·exp(C·λ·p(·|B))`, with q = p for any other text, and the student imitates that teacher more as training
goes on:

    loss = (1 − π)·CE(y, p) + π·CE(q, p),  π = 1 − 0.95^epochs

The second term is computed as a KL divergence, which has the same gradient. The student makes the
predictions. The authors' code applies the rule twice, which this does not.
"""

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
    """Trains the model to imitate its predictions, corrected so that in "A but B" clause B decides."""

    options: LogicOptions

    def weigh(self, model: Model, run: Pass) -> float:
        """Return 1 − π, the weight of the labels' loss, which decays with the epochs."""
        return self.options.decay ** (model.clock.step / model.clock.steps_per_epoch)

    def term(self, model: Model, run: Pass) -> Tensor:
        divergence = model.readout.answer.distance(run.scores, self.teacher_scores(model, run))
        return (1 - self.weigh(model, run)) * divergence

    @torch.no_grad()
    def teacher_scores(self, model: Model, run: Pass) -> Tensor:
        """Return the teacher's logits, `[examples, classes]`, by running the model on each clause B."""
        field = model.readout.task.fields[0]
        word = "|".join(re.escape(normalize(form, self.options.word)) for form in ("NFC", "NFD"))
        rule = re.compile(rf"\S\s+(?:{word})\s+(\S.*)", re.I | re.S)
        clauses = {
            index: replace(row, fields={**row.fields, field: match[1]}, parse=None)
            for index, row in enumerate(run.batch.examples)
            if not row.spans and (match := rule.search(row.fields[field]))
        }
        scores = run.scores.clone()
        if clauses:
            batch = model.batch(model.readout.encode(list(clauses.values())))
            scores[list(clauses)] += self.options.strength * model(batch).scores.softmax(-1)
        return scores
