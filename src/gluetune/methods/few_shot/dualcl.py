"""Dual contrastive learning (Chen et al. 2022). The authors' code leaves a constant in each denominator."""

from collections.abc import Sequence

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, TokenSequence
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Backbone
from gluetune.errors import UsageError
from gluetune.methods.few_shot import DualClOptions
from gluetune.methods.few_shot.contrast import contrast
from gluetune.methods.few_shot.words import label_words
from gluetune.readouts.base import TransformerReadout
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render


class DualCl(TransformerReadout):
    """A line is `[CLS] labels [SEP] text`, and class k scores `z·θ_k`.

    z is the state of [CLS], and θ_k that of class k's label word. The labels share one position, so their
    order does not matter. The paper gives them position 0, where some models turn any token into nearly the
    state of [CLS], which leaves little difference between the classes to learn from.
    """

    top = "states"
    compares_rows = True

    def __init__(self, options: DualClOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length)
        self.options = options
        words = label_words(task, options.words, "dualcl.words")
        tokens = self._lines.continuations([f" {word}" for word in words])
        for word, own in zip(words, tokens, strict=True):
            if len(own) != 1 or tokens.count(own) > 1:
                raise UsageError(
                    "bad_words",
                    f"The label word {word!r} is not one token of its own in {pretrained.id}. "
                    "Choose others with --set dualcl.words=A,B.",
                )
        self.labels = [token for (token,) in tokens]

    def attach(self, backbone: Backbone) -> None:
        if not self.options.dropout:
            backbone.turn_off_dropout()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        texts = [[render(template, example) for template in self.task.inputs] for example in examples]
        made = self._lines.make(texts, spare=[len(self.labels) + 1] * len(texts))
        return [
            Encoded(example, [self._with_labels(lines[0])], cut=cut)
            for example, (lines, cut) in zip(examples, made, strict=True)
        ]

    def _with_labels(self, line: TokenSequence) -> TokenSequence:
        first, *rest = line.ids
        lead, shared = [first, *self.labels], self.options.label_position
        return TokenSequence(
            [*lead, rest[-1], *rest],
            [0] * len(lead) + list(line.types),
            read=range(len(lead)),
            positions=[0, *[shared] * len(self.labels), *range(shared + 1, shared + len(rest) + 2)],
        )

    def _features(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """z as `[E, width]`, and θ as `[E, classes, width]`."""
        states = outputs.unflatten(0, (-1, 1 + len(self.labels)))
        return states[:, 0], states[:, 1:]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        text, labels = self._features(outputs)
        return (labels * text[:, None]).sum(-1)

    def loss(self, run: Pass) -> Tensor:
        (text, labels), gold = self._features(run.outputs), run.batch.columns["gold"]
        right, classes = (labels * gold[..., None]).sum(1), gold.int().argmax(-1)
        alpha, temperature = self.options.alpha, self.options.temperature
        dual = contrast(right, text, classes, temperature) + contrast(text, right, classes, temperature)
        return (1 - alpha) * super().loss(run) + alpha / 2 * dual
