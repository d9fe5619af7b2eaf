"""ATTEMPT (Asai et al. 2022)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gluetune.core.forward import Where
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.methods.peft.prompt import SoftPrompt, Text, initial_prompt
from gluetune.methods.transfer.options import AttemptOptions
from gluetune.methods.transfer.sources import arrays, prompt_of
from gluetune.methods.transfer.weighing import Weighing

_INITIAL_SPREAD = 0.01


class Attempt(SoftPrompt, Weighing):
    """`P(x) = P_t + Σ a_j P_j`, over the frozen source prompts and P_t itself.

    `a = softmax(⟨max P_j, LN(W_up SiLU(W_down max E(x)))⟩ / T)`, each maximum being over positions. In a
    joint run each task has its own P_t, and all share the attention. The authors' code leaves LN frozen and
    takes the maximum over padding too.
    """

    options: AttemptOptions
    #: [K, length, width]
    sources: Tensor

    def attach(self, model: Model) -> None:
        options = self.options
        self.reserve(model, options.length, "attempt.length")
        first = initial_prompt(model, options.length, options.init)
        width = first.shape[1]
        self._tasks = list(model.readouts)
        self._temperature = options.temperature or width * math.e
        self.prompts = nn.ParameterList(first.clone() for _ in self._tasks)
        self.register_buffer("sources", first.repeat(len(options.sources), 1, 1))
        down = nn.Linear(width, options.bottleneck, bias=False)
        up = nn.Linear(options.bottleneck, width, bias=False)
        for layer in (down, up):
            nn.init.normal_(layer.weight, std=_INITIAL_SPREAD)
        self.attention = nn.Sequential(down, nn.SiLU(), up, nn.LayerNorm(width))

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        if not lesson.sources:
            return
        for source, run in zip(self.sources, lesson.sources, strict=False):
            source.copy_(torch.from_numpy(prompt_of(run)))
        for prompt in self.prompts:
            prompt.copy_(self.sources[0])
        if self.options.pretrain_attention:
            learned = arrays(lesson.sources[-1], "attempt.attention.")
            self.attention.load_state_dict({name: torch.from_numpy(own) for name, own in learned.items()})

    def rows(self, text: Text, where: Where) -> Tensor:
        own = self.prompts[self._tasks.index(where.run.batch.task)]
        prompts = torch.cat([self.sources, own[None]])
        # In fp32, or the weights of near rivals would round alike and the prompt's updates would be lost.
        with torch.autocast(own.device.type, enabled=False):
            weights = self.attend(text, prompts)
            self.weighed(weights, where)
            return own + torch.tensordot(weights, prompts, 1)

    def attend(self, text: Text, prompts: Tensor) -> Tensor:
        """[S, K + 1]"""
        tokens = text.embeddings
        pooled = tokens.new_zeros(len(text.examples), tokens.shape[1]).scatter_reduce(
            0, text.line[:, None].expand_as(tokens), tokens, "amax", include_self=False
        )
        return (self.attention(pooled) @ prompts.amax(1).T / self._temperature).softmax(-1)

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        own = dict.fromkeys(self.attention.parameters(), self.options.attention_rate)
        return {**super().lr_multipliers(model), **own}
