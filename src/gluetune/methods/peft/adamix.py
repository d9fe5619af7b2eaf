"""AdaMix, a mixture of adapters with random routing (Wang et al. 2022)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from gluetune.core.forward import Layer, Pass, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.peft import AdaMixOptions
from gluetune.methods.peft.adapter import linear_layer
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.answers import Number

_LOGITS = "adamix.logits"


class Copies(nn.ModuleList):
    """Several linear layers of one shape. A training pass uses one, and prediction uses their mean."""

    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__(linear_layer(inputs, outputs, "normal") for _ in range(copies))

    def averaged(self) -> list[Tensor]:
        """Return the mean weight and the mean bias of the copies."""
        return [torch.stack([getattr(layer, name) for layer in self]).mean(0) for name in ("weight", "bias")]

    def forward(self, x: Tensor, route: int | None) -> Tensor:
        return linear(x, *self.averaged()) if route is None else self[route % len(self)](x)


class MixedAdapter(nn.Module):
    """Turns a feed-forward layer's output h into `h + up(GELU(downᵢ(h)))`, for a random copy i."""

    def __init__(self, inputs: int, options: AdaMixOptions) -> None:
        super().__init__()
        self.down = Copies(inputs, options.width, options.copies)
        self.up = Copies(options.width, inputs, 1 if options.share_up else options.copies)

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        h, seed = inner(x), where.run.dropout
        # The route comes from the pass's seed, so all its padded blocks and any recomputation agree on it.
        down, up = (None if seed is None else derive(seed, where.site, side) for side in ("down", "up"))
        return h + self.up(gelu(self.down(h, down)), up)


class AdaMix(Part):
    """Adds a `MixedAdapter` to each block, and a loss that asks two random routes to agree.

    The loss is `½ [KL(sg q ‖ p) + KL(sg p ‖ q)]`, where q comes from a second pass and sg stops the gradient.
    """

    options: AdaMixOptions

    def attach(self, model: Model) -> None:
        self.adapters = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            self.adapters[site_name(site)] = adapter = MixedAdapter(projection.shape[0], self.options)
            model.backbone.edit(site, adapter)
        if transformer_of(model).top in ("causal", "seq2seq"):
            model.backbone.register_forward_hook(_record_logits)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        answer = model.readout.answer
        if run.dropout is None or not self.options.consistency or isinstance(answer, Number):
            return 0.0
        other = model(run.batch, dropout=derive(run.dropout, "second route"))
        kl = _token_kl if _LOGITS in run.notes else _answer_kl
        return self.options.consistency / 2 * (kl(model, run, other) + kl(model, other, run))


def _record_logits(_backbone: nn.Module, inputs: tuple[Pass], logits: Tensor) -> None:
    inputs[0].notes[_LOGITS] = [logits]


def _answer_kl(model: Model, run: Pass, target: Pass) -> Tensor:
    return model.readout.answer.distance(run.scores, target.scores.detach())


def _token_kl(model: Model, run: Pass, target: Pass) -> Tensor:
    """Return `[E]`, the KL over the vocabulary at the correct answer's tokens, weighted as in its score."""
    columns = run.batch.columns
    example, answer, row, _ = columns["picks"]
    log_p, log_q = (one.notes[_LOGITS][0].to(run.scores.dtype).log_softmax(-1) for one in (run, target))
    token_kl = nn.functional.kl_div(log_p, log_q.detach(), reduction="none", log_target=True).sum(-1)
    gold = columns["gold"].to(token_kl.dtype)
    weights = (gold / gold.sum(-1, keepdim=True).clamp(min=1))[example, answer] * columns["pick_weights"]
    return token_kl.new_zeros(len(run.batch)).index_add(0, example, weights * token_kl[row])
