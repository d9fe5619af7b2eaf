"""AdaMix (Wang et al. 2022)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from gluetune.core.forward import Layer, Pass, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.peft import AdaMixOptions
from gluetune.methods.peft.bottleneck import linear_layer
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.answers import Number

_LOGITS = "adamix.logits"


class Copies(nn.ModuleList):
    """Linear layers of one shape. A training pass takes one of them, and any other their average."""

    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__(linear_layer(inputs, outputs, "normal") for _ in range(copies))

    def averaged(self) -> list[Tensor]:
        """The weight and the bias."""
        return [torch.stack([own.get_parameter(name) for own in self]).mean(0) for name in ("weight", "bias")]

    def forward(self, x: Tensor, route: int | None) -> Tensor:
        return linear(x, *self.averaged()) if route is None else self[route % len(self)](x)


class MixedAdapter(nn.Module):
    """`h + up(GELU(downᵢ(h)))`, on a feed-forward layer's output."""

    def __init__(self, inputs: int, options: AdaMixOptions) -> None:
        super().__init__()
        self.down = Copies(inputs, options.width, options.copies)
        self.up = Copies(options.width, inputs, 1 if options.share_up else options.copies)

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        h, seed = inner(x), where.run.dropout
        # From the pass's seed, so that each of its padded blocks, and a recomputation, take the same route.
        down, up = (None if seed is None else derive(seed, where.site, side) for side in ("down", "up"))
        return h + self.up(gelu(self.down(h, down)), up)


class AdaMix(Part):
    """Adds `½ [KL(sg q ‖ p) + KL(sg p ‖ q)]`, where q comes from a second pass with routes of its own."""

    options: AdaMixOptions

    def attach(self, model: Model) -> None:
        self.adapters = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            self.adapters[site_name(site)] = adapter = MixedAdapter(len(projection.weight), self.options)
            model.backbone.edit(site, adapter)
        if transformer_of(model).top in ("causal", "seq2seq"):
            model.backbone.register_forward_hook(_note_logits)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        answer = model.readout.answer
        if run.dropout is None or not self.options.consistency or isinstance(answer, Number):
            return 0.0
        other = model(run.batch, dropout=derive(run.dropout, "second route"))
        gap = _token_gap if _LOGITS in run.notes else _answer_gap
        return self.options.consistency / 2 * (gap(model, run, other) + gap(model, other, run))


def _note_logits(_backbone: nn.Module, inputs: tuple[Pass], logits: Tensor) -> None:
    inputs[0].notes[_LOGITS] = [logits]


def _answer_gap(model: Model, run: Pass, target: Pass) -> Tensor:
    return model.readout.answer.distance(run.scores, target.scores.detach())


def _token_gap(model: Model, run: Pass, target: Pass) -> Tensor:
    """Over the vocabulary at each token of the right answer, weighted as those tokens are in its score."""
    columns = run.batch.columns
    example, answer, row, _ = columns["picks"]
    ours, theirs = (own.notes[_LOGITS][0].to(run.scores.dtype).log_softmax(-1) for own in (run, target))
    gaps = nn.functional.kl_div(ours, theirs.detach(), reduction="none", log_target=True).sum(-1)
    gold = columns["gold"].to(gaps.dtype)
    shares = (gold / gold.sum(-1, keepdim=True).clamp(min=1))[example, answer] * columns["pick_weights"]
    return gaps.new_zeros(len(run.batch)).index_add(0, example, shares * gaps[row])
