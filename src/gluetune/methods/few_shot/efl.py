"""Entailment as few-shot learning (Wang et al. 2021), without its optional augmentation."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch
from gluetune.core.forward import Pass
from gluetune.methods.few_shot import EflOptions
from gluetune.methods.few_shot.words import label_words
from gluetune.readouts.entailment import Entailment
from gluetune.readouts.options import EntailmentOptions
from gluetune.tasks.task import Task
from gluetune.tasks.templates import MASK


class Efl(Entailment):
    """A description's score is `z_entailment − logsumexp(the other z)`, under binary cross-entropy.

    Of two classes only the second is described, and its probability is that of entailment.
    """

    def __init__(self, options: EflOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        self._binary = task.kind == "class" and len(task.classes) == 2
        words = label_words(task, options.words, "efl.words")
        hypothesis = EntailmentOptions(hypothesis=options.hypothesis or _usual_hypothesis(task))
        super().__init__(hypothesis, task, pretrained, max_length, words[1:] if self._binary else words)

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits, at = self.layer(outputs), self.entailed
        others = torch.cat([logits[:, :at], logits[:, at + 1 :]], 1)
        odds = (logits[:, at] - others.logsumexp(-1)).view(len(batch), -1)
        return torch.cat([torch.zeros_like(odds), odds], 1) if self._binary else odds

    def loss(self, run: Pass) -> Tensor:
        described = slice(self._binary, None)
        scores, gold = run.scores[:, described], run.batch.columns["gold"][:, described]
        return binary_cross_entropy_with_logits(scores, gold.to(scores.dtype), reduction="none").sum(-1)


def _usual_hypothesis(task: Task) -> str:
    """What follows the text in a benchmark's cloze, such as `It was great.`"""
    if task.columns or len(task.fields) > 1 or "masked" not in task.prompts:
        return EntailmentOptions().hypothesis
    return task.prompts["masked"].template.rpartition("}")[2].strip().replace(MASK, " {choice}")
