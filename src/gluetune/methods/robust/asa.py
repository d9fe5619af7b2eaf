"""ASA: adversarial self-attention (Wu et al. 2023).

Each block has an adversary that chooses a binary mask M over the links between tokens. A second pass f_M runs
with the masked links removed, and the loss gains

    ½·D(f(x), f_M(x)) + τ²·ΣM

where D is the symmetric KL divergence. M's gradient is reversed, so the adversaries learn to change the
answers while keeping as many links as they can. As in the authors' code, the mask is not sampled.
"""

import torch
from torch import Tensor, nn

from gluetune.core.forward import Edit, Layer, Pass, Site, Where, upcast
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.robust import AsaOptions

_MASKED_SCORE = -1e4


def reversed_gradient(x: Tensor) -> Tensor:
    """Return `x` unchanged, but with its gradient negated in the backward pass."""
    return 2 * x.detach() - x


class Adversary(nn.Module):
    """Chooses one block's attention mask, which all its heads share.

    It keeps the links with `(H Q)(H K)ᵀ > 0`, and learns by the straight-through gradient of their sigmoid.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, states: Tensor, lengths: list[int]) -> Tensor:
        """Return the mask, which is 1 for each pair of tokens whose link is kept.

        Args:
            states: H, the input of the block's attention, `[tokens, width]`.
            lengths: The number of tokens in each sequence.

        Returns:
            `[pairs]`, ordered by sequence and then by query.
        """
        states = states.detach()
        lines = zip(self.query(states).split(lengths), self.key(states).split(lengths), strict=True)
        products = torch.cat([(queries @ keys.T).flatten() for queries, keys in lines])
        scores = upcast(products) / states.shape[1] ** 0.5
        soft = scores.sigmoid()
        return (scores > 0) + (soft - soft.detach())


class Asa(Part):
    """Penalises the change in the model's answers when the adversaries mask its attention."""

    options: AsaOptions

    def attach(self, model: Model) -> None:
        keys = model.backbone.sites("key").values()
        self.adversaries = nn.ModuleList(Adversary(key.shape[1]) for key in keys)

    def term(self, model: Model, run: Pass) -> Tensor:
        masked = self.masked_pass(model, run)
        masks = torch.stack(masked.notes[self]).sum(0)
        links = run.batch.by_example(masks, run.batch.source.pair_example_index, "sum")
        # Keep this term's gradient but not its value, because thousands of links would swamp the logged loss.
        kept = self.options.tau**2 * (links - links.detach())
        return model.readout.answer.divergence(run.scores, masked.scores) / 2 + kept

    def masked_pass(self, model: Model, run: Pass) -> Pass:
        """Repeat `run` with the adversaries' masks. The new pass has each block's mask in `notes[self]`."""
        lengths, masks = run.batch.source.lengths.tolist(), {}

        def choose_mask(inner: Layer, states: Tensor, where: Where) -> Tensor:
            masks[where.site.layer] = reversed_gradient(self.adversaries[where.site.layer](states, lengths))
            where.note(self, masks[where.site.layer])
            return inner(states)

        def apply_mask(inner: Layer, scores: Tensor, where: Where) -> Tensor:
            return inner(scores) + _MASKED_SCORE * (1 - masks[where.site.layer][:, None])

        edits: dict[Site, Edit] = dict.fromkeys(model.backbone.sites("key"), choose_mask)
        edits |= dict.fromkeys(model.backbone.sites("scores"), apply_mask)
        return model(run.batch, dropout=run.dropout, edits=edits)
