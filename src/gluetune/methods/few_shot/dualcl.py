"""DualCL: dual contrastive learning (Chen et al. 2022).

The input is `[CLS] label words [SEP] text`. With z the last state of [CLS] and θ_k that of class k's label
word, the logit of class k is `z·θ_k`, so each example brings its own classifier. With θ* the state of the
true label, the loss is

    (1 − α)·CE + α/2·[SupCon(θ*, z) + SupCon(z, θ*)]

The authors' code leaves a constant in each denominator of SupCon, which this does not.
"""

from collections.abc import Sequence

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, TokenSequence
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Backbone
from gluetune.errors import UsageError
from gluetune.methods.few_shot import DualClOptions
from gluetune.methods.few_shot.label_words import label_words
from gluetune.methods.few_shot.supcon import supcon_loss
from gluetune.readouts.base import TransformerReadout
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render


class DualCl(TransformerReadout):
    """A readout that scores each class by the product of the [CLS] state and its label word's state.

    The label words share one position id, so their order does not matter. The paper gives them position 0,
    where some models turn any token into nearly the state of [CLS], which leaves little difference between
    the classes to learn from.
    """

    top = "states"
    compares_rows = True

    def __init__(self, options: DualClOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length)
        self.options = options
        words = label_words(task, options.words, "dualcl.words")
        tokens = self._builder.continuations([f" {word}" for word in words])
        for word, ids in zip(words, tokens, strict=True):
            if len(ids) != 1 or tokens.count(ids) > 1:
                raise UsageError(
                    "bad_words",
                    f"The label word {word!r} is not a single, distinct token in {pretrained.id}. "
                    "Choose others with --set dualcl.words=A,B.",
                )
        self.label_ids = [token for (token,) in tokens]

    def attach(self, backbone: Backbone) -> None:
        if not self.options.dropout:
            backbone.turn_off_dropout()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        texts = [[render(template, example) for template in self.task.inputs] for example in examples]
        encoded = self._builder.make(texts, spare=[len(self.label_ids) + 1] * len(texts))
        return [
            Encoded(example, [self._with_labels(lines[0])], cut=truncated)
            for example, (lines, truncated) in zip(examples, encoded, strict=True)
        ]

    def _with_labels(self, line: TokenSequence) -> TokenSequence:
        """Insert the label words and a separator after [CLS], and mark [CLS] and the labels to be read."""
        first, *rest = line.ids
        prefix, label_position = [first, *self.label_ids], self.options.label_position
        text_positions = range(label_position + 1, label_position + len(rest) + 2)
        positions = [0, *[label_position] * len(self.label_ids), *text_positions]
        types = [0] * len(prefix) + list(line.types)
        return TokenSequence([*prefix, rest[-1], *rest], types, read=range(len(prefix)), positions=positions)

    def _features(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split the outputs into z, `[examples, width]`, and θ, `[examples, classes, width]`."""
        states = outputs.unflatten(0, (-1, 1 + len(self.label_ids)))
        return states[:, 0], states[:, 1:]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        z, theta = self._features(outputs)
        return (theta * z[:, None]).sum(-1)

    def loss(self, run: Pass) -> Tensor:
        z, theta = self._features(run.outputs)
        gold, alpha, tau = run.batch.columns["gold"], self.options.alpha, self.options.temperature
        gold_theta, classes = (theta * gold[..., None]).sum(1), gold.int().argmax(-1)
        dual = supcon_loss(gold_theta, z, classes, tau) + supcon_loss(z, gold_theta, classes, tau)
        return (1 - alpha) * super().loss(run) + alpha / 2 * dual
