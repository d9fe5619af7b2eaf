"""SPoT (Vu et al. 2022). `retrieval` chooses the prompts that it starts from."""

import numpy as np
import torch
from torch import nn

from gluetune.core.interfaces import Findings, Lesson
from gluetune.core.model import Model
from gluetune.methods.peft.prompt import PromptTuning, initial_prompt
from gluetune.methods.transfer.options import SpotOptions
from gluetune.methods.transfer.sources import prompt_of
from gluetune.methods.transfer.weighing import report_weights


class Spot(PromptTuning):
    """Prompt tuning from `Σ α_r P_r`, or from the one prompt that a mixture of the sources learned."""

    options: SpotOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "spot.length")
        self.prompt = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        if prompts := [prompt_of(run) for run in lesson.sources]:
            weights = self.options.weights if len(prompts) > 1 else None
            self.prompt.copy_(torch.from_numpy(np.average(prompts, axis=0, weights=weights)))

    def report(self, model: Model, findings: Findings) -> None:
        report_weights(findings, self.options.sources, self.options.weights)
