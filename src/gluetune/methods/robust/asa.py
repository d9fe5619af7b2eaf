"""Adversarial self-attention (Wu et al. 2023), as in the authors' code, where the mask is not sampled."""

import torch
from torch import Tensor, nn

from gluetune.core.forward import Edit, Layer, Pass, Site, Where, widened
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.robust import AsaOptions

_CUT = -1e4


def reversed_gradient(x: Tensor) -> Tensor:
    return 2 * x.detach() - x


class Adversary(nn.Module):
    """Keeps the links with `(H Q)(H K)ᵀ > 0`, for all heads at once, and learns through their sigmoid."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, states: Tensor, lengths: list[int]) -> Tensor:
        """M, [pairs]."""
        states = states.detach()
        lines = zip(self.query(states).split(lengths), self.key(states).split(lengths), strict=True)
        scores = (
            widened(torch.cat([(own @ others.T).flatten() for own, others in lines])) / states.shape[1] ** 0.5
        )
        soft = scores.sigmoid()
        return (scores > 0) + (soft - soft.detach())


class Asa(Part):
    """Adds `½·D(f(x), f_M(x)) + τ²·ΣM`. M's gradient is reversed, so the adversaries raise both terms."""

    options: AsaOptions

    def attach(self, model: Model) -> None:
        keys = model.backbone.sites("key").values()
        self.adversaries = nn.ModuleList(Adversary(key.weight.shape[1]) for key in keys)

    def term(self, model: Model, run: Pass) -> Tensor:
        masked = self.masked_pass(model, run)
        links = run.batch.by_example(
            torch.stack(masked.notes[self]).sum(0), run.batch.source.pair_example_index, "sum"
        )
        # Thousands of links would drown the logged loss, and only their gradient matters.
        kept = self.options.tau**2 * (links - links.detach())
        return model.readout.answer.divergence(run.scores, masked.scores) / 2 + kept

    def masked_pass(self, model: Model, run: Pass) -> Pass:
        """Its notes hold each block's M."""
        lengths, masks = run.batch.source.lengths.tolist(), {}

        def choose(inner: Layer, states: Tensor, where: Where) -> Tensor:
            masks[where.site.layer] = reversed_gradient(self.adversaries[where.site.layer](states, lengths))
            where.note(self, masks[where.site.layer])
            return inner(states)

        def cut(inner: Layer, scores: Tensor, where: Where) -> Tensor:
            return inner(scores) + _CUT * (1 - masks[where.site.layer][:, None])

        edits: dict[Site, Edit] = dict.fromkeys(model.backbone.sites("key"), choose)
        return model(
            run.batch, dropout=run.dropout, edits=edits | dict.fromkeys(model.backbone.sites("scores"), cut)
        )
