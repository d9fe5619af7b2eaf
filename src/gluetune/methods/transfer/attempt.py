"""ATTEMPT: attentional mixtures of soft prompts (Asai et al. 2022).

Each input x gets its own prompt, by attention over the frozen source prompts and the trained target prompt
P_t, which is one of the P_j:

    P(x) = P_t + Σ_j a_j·P_j
    a = softmax(⟨max P_j, LN(W_up·SiLU(W_down·max E(x)))⟩ / T)

E(x) are the input's embeddings, and each maximum is over positions. In a multi-task run each task has its own
P_t, and all share the attention. The authors' code leaves LN frozen, and takes the maximum over padding too.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gluetune.core.forward import Where
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.methods.peft.prompt import SoftPrompt, Text, initial_prompt
from gluetune.methods.transfer import AttemptOptions
from gluetune.methods.transfer.sources import (
    ReportsSourceWeights,
    arrays,
    choose_sources,
    prompt_stage,
    saved_prompt,
    source_names,
)
from gluetune.recipes.stages import Stage, StagedOptions, StageRunner, Start

_INIT_STD = 0.01


class Attempt(SoftPrompt, ReportsSourceWeights):
    """A soft prompt that adds, for each input, an attention-weighted mixture of prompts to the task's."""

    options: AttemptOptions
    #: The frozen source prompts, `[sources, length, width]`.
    sources: Tensor

    def attach(self, model: Model) -> None:
        options = self.options
        self.reserve(model, options.length, "attempt.length")
        initial = initial_prompt(model, options.length, options.init)
        width = initial.shape[1]
        self._tasks = list(model.readouts)
        self._temperature = options.temperature or width * math.e
        self.prompts = nn.ParameterList(initial.clone() for _ in self._tasks)
        self.register_buffer("sources", initial.repeat(len(options.sources), 1, 1))
        down = nn.Linear(width, options.bottleneck, bias=False)
        up = nn.Linear(options.bottleneck, width, bias=False)
        for layer in (down, up):
            nn.init.normal_(layer.weight, std=_INIT_STD)
        self.attention = nn.Sequential(down, nn.SiLU(), up, nn.LayerNorm(width))

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Load the sources' prompts and any pretrained attention. Each target prompt starts as the first."""
        if not lesson.sources:
            return
        for source, run in zip(self.sources, lesson.sources, strict=False):
            source.copy_(torch.from_numpy(saved_prompt(run)))
        for prompt in self.prompts:
            prompt.copy_(self.sources[0])
        if self.options.pretrain_attention:
            learned = arrays(lesson.sources[-1], "attempt.attention.")
            self.attention.load_state_dict({name: torch.from_numpy(array) for name, array in learned.items()})

    def rows(self, text: Text, where: Where) -> Tensor:
        """Return the prompt P(x) of each sequence, `[sequences, length, width]`."""
        target = self.prompts[self._tasks.index(where.run.batch.task)]
        prompts = torch.cat([self.sources, target[None]])
        # In bf16, close attention weights would round to one value, and small updates would be lost.
        with torch.autocast(target.device.type, enabled=False):
            weights = self.attend(text, prompts)
            self.record_weights(weights, where)
            return target + torch.tensordot(weights, prompts, 1)

    def attend(self, text: Text, prompts: Tensor) -> Tensor:
        """Return each sequence's attention weights over `prompts`, `[sequences, sources + 1]`."""
        tokens = text.embeddings
        pooled = tokens.new_zeros(len(text.examples), tokens.shape[1]).scatter_reduce(
            0, text.sequence_index[:, None].expand_as(tokens), tokens, "amax", include_self=False
        )
        return (self.attention(pooled) @ prompts.amax(1).T / self._temperature).softmax(-1)

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        attention = dict.fromkeys(self.attention.parameters(), self.options.attention_rate)
        return {**super().lr_multipliers(model), **attention}


def train_sources(options: AttemptOptions, runner: StageRunner) -> Start:
    """Train a prompt on each source and then, with `pretrain_attention`, the attention on all of them."""
    sources = choose_sources(runner)
    stages = [prompt_stage(source, options) for source in sources]
    if options.pretrain_attention:
        settings = options.model_dump(exclude={*StagedOptions.model_fields, "pretrain_attention"})
        stages.append(Stage("attempt", sources, settings, after=tuple(stages)))
    return Start(runner.train(stages), source_names(sources))
