"""The readout of the small models: a linear layer over the network's features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gluetune.backbones.dropout import Dropout
from gluetune.core.batch import Batch, Encoded
from gluetune.core.forward import Pass, upcast
from gluetune.core.interfaces import Backbone
from gluetune.errors import UsageError
from gluetune.methods.small.backbone import WordBackbone
from gluetune.methods.small.networks.layers import hidden_layer
from gluetune.methods.small.trees import PHRASES, TreeBackbone
from gluetune.readouts.head import LinearReadout
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text

_PAIR_UNITS = 300
#: A network's score s, from 0 to 1, becomes the logit `_LOGIT_SCALE·(s − ½)`.
_LOGIT_SCALE = 10.0
# Tokenising takes over 100 bytes of memory for each character, so texts are cut first, and taken a few at a
# time. The cut lies so far out that the token limit comes before it in any ordinary text.
_CHARACTERS_PER_TOKEN, _MIN_CHARACTERS, _ROWS_AT_ONCE = 100, 50_000, 32


def most_characters(max_length: int) -> int:
    """Return how many characters of a text are tokenised for a model that reads `max_length` tokens."""
    return max(_CHARACTERS_PER_TOKEN * max_length, _MIN_CHARACTERS)


class WordHead(LinearReadout):
    """A readout that scores a text by a linear layer over a small network's features.

    The two texts of a pair are encoded separately, and their features are then combined by a ReLU layer.
    """

    def __init__(self, _: Options, task: Task, _pretrained: None, max_length: int) -> None:
        super().__init__(task)
        self.max_length = max_length

    def load_backbone(self) -> Backbone:
        raise UsageError("bad_combination", "word-head reads a small model. Name one, such as --model cnn.")

    def attach(self, backbone: Any) -> None:
        self._backbone: list[WordBackbone] = [backbone]  # In a list, so that its weights are saved once.
        network, paired = backbone.network, len(self.task.inputs) > 1
        self.max_length = min(self.max_length, getattr(network.options, "length", self.max_length))
        if self.max_length < 2 * len(self.task.inputs):
            raise UsageError(
                "no_room", f"--max-length {self.max_length} leaves no room for the text. Raise it."
            )
        self.dropout = Dropout(network.options.dropout)
        self.compare = hidden_layer(4 * network.features, _PAIR_UNITS) if paired else None
        self.layer = nn.Linear(_PAIR_UNITS if paired else network.features, len(self.task.classes) or 1)
        #: An extra logit for the phrases of a parse that belong to none of the classes.
        self.neutral = nn.Linear(network.features, 1) if isinstance(backbone, TreeBackbone) else None
        if network.outputs_scores:
            self.layer.weight.data = _LOGIT_SCALE * torch.eye(network.features)
            self.layer.bias.data.fill_(-_LOGIT_SCALE / 2)
            self.layer.requires_grad_(False)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        limit, encoded = most_characters(self.max_length), []
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            rows = examples[start : start + _ROWS_AT_ONCE]
            whole = [[render_text(template, row) for template in self.task.inputs] for row in rows]
            shortened = [[text[:limit] for text in texts] for texts in whole]
            tokenised = self._backbone[0].lines(rows, shortened, self.max_length)
            encoded += [
                Encoded(row, lines, cut=cut or max(map(len, texts)) > limit)
                for row, texts, (lines, cut) in zip(rows, whole, tokenised, strict=True)
            ]
        return encoded

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        """Combine the features u and v of a pair's texts, by a ReLU layer over `[u; v; |u − v|; u ⊙ v]`."""
        assert self.compare is not None
        return self.compare(torch.cat([first, second, (first - second).abs(), first * second], -1))

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        features = outputs if self.compare is None else self.joined(outputs[::2], outputs[1::2])
        return self.layer(self.dropout(features))

    def loss(self, run: Pass) -> Tensor:
        """Return each example's loss: the network's own if it has one, or else the task's.

        A tree model adds the cross-entropy of every labelled phrase in the example's parse.
        """
        if (network := self._backbone[0].network).outputs_scores:
            # Convert the logits back, and do not use the network's outputs, so that what a part added counts.
            return network.loss(run.scores / _LOGIT_SCALE + 0.5, run.batch.columns["gold"])
        if self.neutral is None or PHRASES not in run.notes:
            return super().loss(run)
        features, labels, example = run.notes[PHRASES]
        scores = torch.cat([layer(upcast(features)) for layer in (self.layer, self.neutral)], 1)
        phrase_losses = nn.functional.cross_entropy(scores, labels, reduction="none")
        return super().loss(run).index_add(0, example, phrase_losses)
