"""PEMT: a multi-task, correlation-guided mixture of experts (Lin et al. 2024), as in its authors' scripts.

`pemt-source` trains, for each source task k, a prompt P_k that starts as a description of the task, and a
low-rank expert `B_k A_k` in every feed-forward layer. `pemt` freezes those, and trains a target prompt P_t,
gates g, an adapter Ad and the normalisation layers. With a the feed-forward layer's inner activation:

    prompt = P_t + Σ_k softmax(P_t P_kᵀ)·P_k
    output = Ad(W_o·a + Σ_k g_k·B_k A_k a)

An encoder layer's gate reads its own a at the prompt's positions, and a decoder layer's gate reads the
encoder's output there. On a causal model the prompt comes first, so the gates are the same for every input.
The task sparsity loss leaves out padding, which the authors' code counts.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import on
from gluetune.core.forward import Layer, Pass, Where
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.adapter import Bottleneck
from gluetune.methods.peft.lora import LowRankUpdate
from gluetune.methods.peft.prompt import SoftPrompt, Text
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transfer import PemtOptions, PemtSourceOptions
from gluetune.methods.transfer.sources import (
    ReportsSourceWeights,
    arrays,
    check_runs,
    choose_sources,
    source_names,
)
from gluetune.methods.transformer import transformer_of
from gluetune.recipes.stages import Stage, StageRunner, Start
from gluetune.tasks import catalog
from gluetune.tasks.task import Task

_REDUCTION = 16
_ATTENTION_DROPOUT = 0.1
_MAX_CLASSES_NAMED = 6


class DescriptionPrompt(SoftPrompt):
    """A soft prompt that starts as the embeddings of a sentence about the task, one vector per token."""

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
        """Return no multipliers. Prompt tuning slows the head to offset its high rate, which PEMT lacks."""
        return {}


class PemtSource(DescriptionPrompt):
    """The source stage, which trains a prompt and a low-rank expert in every feed-forward layer.

    The layer's output is `W_o·a + B A a`. Unlike in LoRA, B starts at random too.
    """

    def attach(self, model: Model) -> None:
        super().attach(model)
        rank = self.options.rank
        self.experts = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            expert = LowRankUpdate(projection, LoraOptions(rank=rank, alpha=rank))
            self.experts[site_name(site)] = expert
            nn.init.uniform_(expert.b, -(rank**-0.5), rank**-0.5)
            model.backbone.edit(site, expert)


class ExpertMixture(nn.Module):
    """One feed-forward layer's frozen experts, with their gate and the target task's adapter."""

    #: The experts' factors: A is `[sources, rank, inner]`, and B is `[sources, width, rank]`.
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
        """Return the gates, `[sequences, sources]`, from the mean of `x` over each sequence's prompt."""
        length = where.sequences.num_virtual_tokens
        prompts = x[on(where.device, np.flatnonzero(where.sequences.positions[where.places] < length))]
        return nn.functional.linear(prompts.unflatten(0, (-1, length)).mean(1), self.gate).float().softmax(-1)

    def forward(self, pretrained: Tensor, a: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Add the gated experts to the pretrained layer's output, and apply the adapter.

        Args:
            pretrained: `W_o·a`, `[tokens, width]`.
            a: The layer's inner activation, `[tokens, inner]`.
            gates: `[tokens, sources]`.

        Returns:
            The layer's new output, `[tokens, width]`, and each expert's, `[sources, tokens, width]`.
        """
        experts = a @ self.a.mT @ self.b.mT
        mixed = pretrained + (gates.T[..., None].to(experts.dtype) * experts).sum(0)
        return mixed + self.adapter(mixed), experts


def sparsity_loss(gates: Tensor, cosines: Tensor) -> Tensor:
    """Return the task sparsity loss `Σ_k ḡ_k·(1 − mean cos_k)`, which favours experts like the output.

    Args:
        gates: `[sequences, sources]`.
        cosines: The similarity of each expert's output to the layer's, `[tokens, sources]`.
    """
    return (gates.mean(0) * (1 - cosines.mean(0))).sum()


class Pemt(DescriptionPrompt, ReportsSourceWeights):
    """The target stage, which mixes the sources' frozen prompts and experts by learned weights."""

    options: PemtOptions
    #: The sources' prompts end to end, and the source that each of those vectors belongs to.
    source_rows: Tensor
    source_of_row: Tensor

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.dropout = nn.Dropout(_ATTENTION_DROPOUT)
        self.register_buffer("source_rows", torch.zeros(0, self.prompt.shape[1]))
        self.register_buffer("source_of_row", torch.zeros(0, dtype=torch.long))
        self.mixtures = nn.ModuleDict()
        for site, projection in model.backbone.sites("ffn_out").items():
            width, inner = projection.shape
            in_decoder = site.stack == "decoder"
            mixture = ExpertMixture(width, inner, width if in_decoder else inner, self.options)
            self.mixtures[site_name(site)] = mixture
            model.backbone.edit(site, partial(self._mix, mixture))
            if in_decoder:
                cross_keys = site._replace(kind="key", stack="cross")
                model.backbone.edit(cross_keys, partial(_gate_on_encoder, mixture))
        for norm in model.backbone.norms():
            norm.requires_grad_(True)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Load every source's prompt and experts from its `pemt-source` run."""
        if not (learned := [arrays(run, "pemt-source.") for run in lesson.sources]):
            return
        prompts = [saved["prompt"] for saved in learned]
        self.source_rows = on(model.device, np.concatenate(prompts))
        self.source_of_row = on(model.device, np.repeat(range(len(prompts)), list(map(len, prompts))))
        for name, factors in self.mixtures.named_buffers():
            factors.copy_(torch.from_numpy(np.stack([saved[f"experts.{name}"] for saved in learned])))

    def rows(self, text: Text, where: Where) -> Tensor:
        """Return the target prompt plus what it reads, by attention, from each source's prompt."""
        prompt = self.prompt
        with torch.autocast(prompt.device.type, enabled=False):  # The scores are unscaled, so may be large.
            scores = prompt @ self.source_rows.T
            attention = torch.zeros_like(scores)
            for source in range(len(self.options.sources)):
                masked = scores.masked_fill(self.source_of_row != source, -torch.inf)
                attention = attention + masked.softmax(-1)
            return prompt + self.dropout(attention) @ self.source_rows

    def _mix(self, mixture: ExpertMixture, inner: Layer, a: Tensor, where: Where) -> Tensor:
        """Run a feed-forward output layer with its experts, and keep what the sparsity loss needs."""
        tokens, batch = where.sequences, where.run.batch
        in_decoder = where.site.stack == "decoder"
        (gates,) = where.run.notes.pop(mixture) if in_decoder else [mixture.gates(a, where)]
        # A decoder has one sequence per candidate answer, and they all use their example's gates.
        line = (tokens.sequence_index if tokens is batch.source else tokens.example_index)[where.places]
        gate_index = np.cumsum(np.diff(line, prepend=line[0]) != 0)
        output, experts = mixture(inner(a), a, gates[on(where.device, gate_index)])
        self.record_weights(gates, where)
        if self.options.sparsity and batch.labelled:
            where.note((mixture, "gates"), gates)
            where.note((mixture, "cosines"), torch.cosine_similarity(output.float(), experts.float(), -1).T)
        return output

    def term(self, model: Model, run: Pass) -> Tensor | float:
        losses = [
            sparsity_loss(torch.cat(run.notes[mixture, "gates"]), torch.cat(run.notes[mixture, "cosines"]))
            for mixture in self.mixtures.values()
            if (mixture, "gates") in run.notes
        ]
        return self.options.sparsity * torch.stack(losses).mean() if losses else 0.0


def _gate_on_encoder(mixture: ExpertMixture, inner: Layer, encoded: Tensor, where: Where) -> Tensor:
    """Compute a decoder block's gates from the encoder's output, and leave them for its mixture.

    This edits the block's cross-attention keys, whose input is that output and which run just before.
    """
    where.run.notes[mixture] = [mixture.gates(encoded, where)]
    return inner(encoded)


def train_sources(options: PemtOptions, runner: StageRunner) -> Start:
    """Train a `pemt-source` stage on each source that is not a finished run already."""
    sources = choose_sources(runner)
    descriptions = options.source_descriptions or (None,) * len(sources)
    if len(descriptions) != len(sources):
        raise UsageError(
            "bad_option",
            f"pemt.source_descriptions has {len(descriptions)} sentence(s) for "
            f"{', '.join(source_names(sources))}. Give one for each, joined by |.",
        )
    check_runs(sources, ["pemt-source"], rank=options.rank)
    stages = [
        source if source.run else Stage("pemt-source", [source], {"rank": options.rank, "description": text})
        for source, text in zip(sources, descriptions, strict=True)
    ]
    description = options.description or describe(runner.tasks[0])
    return Start(runner.train(stages), source_names(sources), {"description": description})


def describe_source(options: PemtSourceOptions, runner: StageRunner) -> Start:
    """Return the description for a `pemt-source` run to store, since it sets the prompt's length.

    That method has no sources, so --source is refused.
    """
    if runner.given:
        raise UsageError("unused_option", "pemt-source learns from no sources. Drop --source, or use pemt.")
    return Start((), (), {"description": options.description or describe(runner.tasks[0])})


def describe(task: Task) -> str:
    """Return a sentence that says what the task is, from its fields and its summary or classes."""
    if benchmark := catalog.BENCHMARKS.get(task.name):
        goal = f"answer: {benchmark.summary}"
    elif task.classes:
        goal = f"choose among {', '.join(task.classes[:_MAX_CLASSES_NAMED])}."
    else:
        goal = "give a number."
    return f"Given {' and '.join(task.fields).replace('_', ' ')}, the task is to {goal}"
