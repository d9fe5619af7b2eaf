"""EFL: entailment as few-shot learner (Wang et al. 2021).

Classification becomes a question for a model that was trained on natural language inference: does the text
entail a description of the class, such as "It was great."? With z the model's logits for that pair, the
description scores `z_entailment − logsumexp(the other z)`, and is trained by binary cross-entropy. The
paper's optional data augmentation is not implemented.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch
from gluetune.core.forward import Pass
from gluetune.methods.few_shot import EflOptions
from gluetune.methods.few_shot.label_words import label_words
from gluetune.readouts.entailment import Entailment
from gluetune.readouts.options import EntailmentOptions
from gluetune.tasks.task import Task
from gluetune.tasks.templates import MASK


class Efl(Entailment):
    """A readout that scores each class by the log-odds that the text entails its description.

    In a task with two classes only the second is described, and its probability is that of entailment.
    """

    def __init__(self, options: EflOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        self._binary = task.kind == "class" and len(task.classes) == 2
        words = label_words(task, options.words, "efl.words")
        hypothesis = EntailmentOptions(hypothesis=options.hypothesis or _default_hypothesis(task))
        super().__init__(hypothesis, task, pretrained, max_length, words[1:] if self._binary else words)

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits, entailed = self.layer(outputs), self.entailed
        others = torch.cat([logits[:, :entailed], logits[:, entailed + 1 :]], 1)
        log_odds = (logits[:, entailed] - others.logsumexp(-1)).view(len(batch), -1)
        return torch.cat([torch.zeros_like(log_odds), log_odds], 1) if self._binary else log_odds

    def loss(self, run: Pass) -> Tensor:
        described = slice(1 if self._binary else 0, None)
        scores, gold = run.scores[:, described], run.batch.columns["gold"][:, described]
        return binary_cross_entropy_with_logits(scores, gold.to(scores.dtype), reduction="none").sum(-1)


def _default_hypothesis(task: Task) -> str:
    """Return the template of a class's description, such as `It was {choice}.`

    A single-text benchmark uses the end of its cloze prompt, and any other task the generic hypothesis.
    """
    if task.columns or len(task.fields) > 1 or "masked" not in task.prompts:
        return EntailmentOptions().hypothesis
    return task.prompts["masked"].template.rpartition("}")[2].strip().replace(MASK, " {choice}")
