"""The readout of a small model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gluetune.backbones.dropout import Dropout
from gluetune.core.batch import Batch, Encoded
from gluetune.core.forward import Pass, widened
from gluetune.core.interfaces import Backbone
from gluetune.errors import UsageError
from gluetune.methods.small.backbone import WordBackbone
from gluetune.methods.small.trees import PHRASES, TreeBackbone
from gluetune.readouts.head import LinearReadout
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text

_PAIR_UNITS = 300
#: Turns a score from 0 to 1 into a logit.
_SHARPNESS = 10.0
# Tokenising takes over 100 bytes of memory for each character, so texts are cut first, and taken a few at a
# time. The cut lies so far out that the token limit comes before it in any ordinary text.
_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS, _ROWS_AT_ONCE = 100, 50_000, 32


def most_characters(max_length: int) -> int:
    """Return how much of a text is tokenised for a model that reads `max_length` tokens."""
    return max(_CHARACTERS_PER_TOKEN * max_length, _FEWEST_CHARACTERS)


class WordHead(LinearReadout):
    """Two texts' features u and v go as `[u; v; |u − v|; u ⊙ v]` through ReLU units."""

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
        self.compare = (
            nn.Sequential(nn.Linear(4 * network.features, _PAIR_UNITS), nn.ReLU()) if paired else None
        )
        self.layer = nn.Linear(_PAIR_UNITS if paired else network.features, len(self.task.classes) or 1)
        #: For the phrases of a parse that belong to none of the classes.
        self.neutral = nn.Linear(network.features, 1) if isinstance(backbone, TreeBackbone) else None
        if network.answers:
            self.layer.weight.data = _SHARPNESS * torch.eye(network.features)
            self.layer.bias.data.fill_(-_SHARPNESS / 2)
            self.layer.requires_grad_(False)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        most, encoded = most_characters(self.max_length), []
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            rows = examples[start : start + _ROWS_AT_ONCE]
            whole = [[render_text(template, row) for template in self.task.inputs] for row in rows]
            shortened = [[text[:most] for text in texts] for texts in whole]
            made = self._backbone[0].lines(rows, shortened, self.max_length)
            encoded += [
                Encoded(row, lines, cut=cut or max(map(len, texts)) > most)
                for row, texts, (lines, cut) in zip(rows, whole, made, strict=True)
            ]
        return encoded

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        assert self.compare is not None
        return self.compare(torch.cat([first, second, (first - second).abs(), first * second], -1))

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.layer(
            self.dropout(outputs if self.compare is None else self.joined(outputs[::2], outputs[1::2]))
        )

    def loss(self, run: Pass) -> Tensor:
        if (network := self._backbone[0].network).answers:
            # From the scores, to which a part may have added.
            return network.loss(run.scores / _SHARPNESS + 0.5, run.batch.columns["gold"])
        if self.neutral is None or PHRASES not in run.notes:
            return super().loss(run)
        features, labels, example = run.notes[PHRASES]
        scores = torch.cat([layer(widened(features)) for layer in (self.layer, self.neutral)], 1)
        of_phrases = nn.functional.cross_entropy(scores, labels, reduction="none")
        return super().loss(run).index_add(0, example, of_phrases)
