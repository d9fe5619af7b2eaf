"""PEMT (Lin et al. 2024), as its authors' scripts have it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import on
from gluetune.core.forward import Layer, Pass, Where
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.bottleneck import Bottleneck
from gluetune.methods.peft.lora import LowRankUpdate
from gluetune.methods.peft.prompt import SoftPrompt, Text
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transfer.options import PemtOptions, PemtSourceOptions
from gluetune.methods.transfer.sources import arrays
from gluetune.methods.transfer.stages import describe
from gluetune.methods.transfer.weighing import Weighing
from gluetune.methods.transformer import transformer_of

_REDUCTION = 16
_ATTENTION_DROPOUT = 0.1


class Described(SoftPrompt):
    """Its prompt starts as the embeddings of a sentence about the task, and is as long."""

    options: PemtSourceOptions

    def attach(self, model: Model) -> None:
        backbone = transformer_of(model)
        ends = (backbone.tokenizer.eos_token_id, backbone.tokenizer.sep_token_id)
        ids = backbone.tokenise(self.options.description or describe(model.readout.task))
        ids += [end for end in ends if end is not None][:1]
        self.reserve(model, len(ids), "pemt.description")
        self.prompt = nn.Parameter(backbone.embed(torch.tensor(ids, device=model.device)).detach())

    def rows(self, text: Text, where: Where) -> Tensor:
        return self.prompt

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        """The rate is an adapter's, which suits a head as it is."""
        return {}


class PemtSource(Described):
    """`F = W_o a + B A a` in every feed-forward layer. Unlike LoRA's, B starts at random too."""

    def attach(self, model: Model) -> None:
        super().attach(model)
        rank = self.options.rank
        self.experts = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            expert = self.experts[site_name(site)] = LowRankUpdate(
                projection, LoraOptions(rank=rank, alpha=rank)
            )
            nn.init.uniform_(expert.b, -(rank**-0.5), rank**-0.5)
            model.backbone.edit(site, expert)


class Mixture(nn.Module):
    """One feed-forward layer's frozen experts, with their gate and the task's adapter."""

    #: [K, rank, inner] and [K, width, rank]
    a: Tensor
    b: Tensor

    def __init__(self, width: int, inner: int, context: int, options: PemtOptions) -> None:
        super().__init__()
        sources = len(options.sources)
        self.register_buffer("a", torch.zeros(sources, options.rank, inner))
        self.register_buffer("b", torch.zeros(sources, width, options.rank))
        self.gate = nn.Parameter(torch.zeros(sources, context))
        self.adapter = Bottleneck(width, options.width or max(1, width // _REDUCTION))

    def gates(self, x: Tensor, where: Where) -> Tensor:
        """[S, K], from the mean of `x` over each line's prompt."""
        slots = where.lines.num_virtual_tokens
        prompts = x[on(where.device, np.flatnonzero(where.lines.positions[where.places] < slots))]
        return nn.functional.linear(prompts.unflatten(0, (-1, slots)).mean(1), self.gate).float().softmax(-1)

    def forward(self, stock: Tensor, a: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and the experts' as `[K, n, width]`. `gates` is `[n, K]`."""
        experts = a @ self.a.mT @ self.b.mT
        mixed = stock + (gates.T[..., None].to(experts.dtype) * experts).sum(0)
        return mixed + self.adapter(mixed), experts


def sparsity_loss(gates: Tensor, cosines: Tensor) -> Tensor:
    """`Σ_k ḡ_k (1 − mean cos_k)`, from each line's gates `[S, K]` and each token's cosines `[n, K]`."""
    return (gates.mean(0) * (1 - cosines.mean(0))).sum()


class Pemt(Described, Weighing):
    """`z = Ad(W_o a + Σ g_k B_k A_k a)`, behind the prompt `Q = P_t + Σ softmax(P_t P_kᵀ) P_k`.

    An encoder layer's gate reads its own `a` at the prompt, and a decoder layer's the encoder's output
    there. On a causal model the prompt comes first, so the gates are the same for every row. The sparsity
    loss leaves padding out, which the authors' code counts.
    """

    options: PemtOptions
    #: The sources' prompts end to end, and the source of each of those rows.
    source_rows: Tensor
    source_of_row: Tensor

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.dropout = nn.Dropout(_ATTENTION_DROPOUT)
        self.register_buffer("source_rows", torch.zeros(0, self.prompt.shape[1]))
        self.register_buffer("source_of_row", torch.zeros(0, dtype=torch.long))
        self.mixtures = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            width, inner = projection.weight.shape
            decodes = site.stack == "decoder"
            mixture = Mixture(width, inner, width if decodes else inner, self.options)
            self.mixtures[site_name(site)] = mixture
            model.backbone.edit(site, partial(self._mix, mixture))
            if decodes:
                model.backbone.edit(site._replace(kind="key", stack="cross"), partial(_read_encoder, mixture))
        for norm in model.backbone.norms():
            norm.requires_grad_(True)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        if not (learned := [arrays(run, "pemt-source.") for run in lesson.sources]):
            return
        prompts = [own["prompt"] for own in learned]
        self.source_rows = on(model.device, np.concatenate(prompts))
        self.source_of_row = on(model.device, np.repeat(range(len(prompts)), [len(own) for own in prompts]))
        for name, factors in self.mixtures.named_buffers():
            factors.copy_(torch.from_numpy(np.stack([own[f"experts.{name}"] for own in learned])))

    def rows(self, text: Text, where: Where) -> Tensor:
        prompt = self.prompt
        with torch.autocast(prompt.device.type, enabled=False):  # The scores are unscaled, so may be large.
            scores = prompt @ self.source_rows.T
            attention = torch.zeros_like(scores)
            for source in range(len(self.options.sources)):
                own = scores.masked_fill(self.source_of_row != source, -torch.inf)
                attention = attention + own.softmax(-1)
            return prompt + self.dropout(attention) @ self.source_rows

    def _mix(self, mixture: Mixture, inner: Layer, a: Tensor, where: Where) -> Tensor:
        tokens, batch = where.lines, where.run.batch
        decodes = where.site.stack == "decoder"
        (gates,) = where.run.notes.pop(mixture) if decodes else [mixture.gates(a, where)]
        # All of an example's candidate answers follow its one source line.
        line = (tokens.line if tokens is batch.source else tokens.example_index)[where.places]
        place = np.cumsum(np.diff(line, prepend=line[0]) != 0)
        output, experts = mixture(inner(a), a, gates[on(where.device, place)])
        self.weighed(gates, where)
        if self.options.sparsity and batch.labelled:
            where.note((mixture, "gates"), gates)
            where.note((mixture, "cosines"), torch.cosine_similarity(output.float(), experts.float(), -1).T)
        return output

    def term(self, model: Model, run: Pass) -> Tensor | float:
        losses = [
            sparsity_loss(torch.cat(run.notes[own, "gates"]), torch.cat(run.notes[own, "cosines"]))
            for own in self.mixtures.values()
            if (own, "gates") in run.notes
        ]
        return self.options.sparsity * torch.stack(losses).mean() if losses else 0.0


def _read_encoder(mixture: Mixture, inner: Layer, encoded: Tensor, where: Where) -> Tensor:
    """Cross-attention's keys are made from the encoder's output, just before the same block's mixture."""
    where.run.notes[mixture] = [mixture.gates(encoded, where)]
    return inner(encoded)
