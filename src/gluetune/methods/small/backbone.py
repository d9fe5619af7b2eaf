"""A network over word vectors, as a backbone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.dropout import Dropout
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.core.axes import Backbone, Findings, Lesson
from gluetune.core.batch import Line, on
from gluetune.core.passes import Pass
from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vectors import Vectors
from gluetune.tasks.task import Example, Task

# Another call of a recurrent network costs more than another call of a transformer's layers.
_SHORTEST_SHARE = 0.5


class Text(NamedTuple):
    """Lines, padded on the right."""

    #: `[lines, length, width]`, and zero in the padding.
    vectors: Tensor
    #: `[lines, length]`, true at real tokens. Every line has one.
    mask: Tensor
    ids: Tensor


class Network(nn.Module):
    """Gives each line of a `Text` its features, whatever its padding."""

    features: int
    #: The length that a `Text` is padded to, at least.
    shortest = 1
    #: It takes a batch's lines in one call, and not in groups of similar length.
    whole_batches = False
    #: Its features are already the classes' scores, from 0 to 1, and it has a `loss` for them.
    answers = False

    def __init__(self, options: Any, width: int, task: Task) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def backbone(cls, options: Any, vectors: VectorOptions, task: Task) -> "WordBackbone":
        return WordBackbone(cls, options, vectors, task)

    def loss(self, features: Tensor, gold: Tensor) -> Tensor:
        raise NotImplementedError


class WordBackbone(Backbone):
    def __init__(self, network: type[Network], options: Any, vectors: VectorOptions, task: Task) -> None:
        super().__init__()
        self.vectors = Vectors(vectors)
        self.network = network(options, self.vectors.width, task)
        self.dropout = Dropout(options.input_dropout)
        self.altered = set(self.weights())
        self.requires_grad_(False)

    def weights(self) -> dict[str, nn.Parameter]:
        return self.state_dict(keep_vars=True)

    def prepare(self, lesson: Lesson) -> None:
        if not len(self.vectors.table):  # A warm start has its source's words.
            texts = (
                (text for row in own for text in row.fields.values())
                for own in (lesson.rows.examples, lesson.scored)
            )
            self.vectors.fill(*texts)

    def lines(
        self, examples: Sequence[Example], texts: Sequence[Sequence[str]], most: int
    ) -> list[tuple[list[Line], bool]]:
        """For each example, a line for each of its one or two `texts`, and whether `most` tokens cut them."""
        tokenizer = self.vectors.tokenizer
        tokenizer.enable_truncation(most)
        made = []
        for each in tokenizer.encode_batch_fast([own[0] if len(own) == 1 else tuple(own) for own in texts]):
            ids, first = each.ids, each.type_ids.count(0)
            made.append(([Line(own) for own in (ids[:first], ids[first:]) if own], bool(each.overflowing)))
        return made

    def forward(self, run: Pass) -> Tensor:
        tokens, network, device = run.batch.source, self.network, self.vectors.table.device
        ids = on(device, tokens.ids)
        rows = self.dropout(self.vectors(ids))
        groups = similar_lengths(tokens.lengths, device, 0.0 if network.whole_batches else _SHORTEST_SHARE)
        features = []
        for lines in groups:
            cells, mask = (
                on(device, own)
                for own in grid(tokens.starts[lines], tokens.lengths[lines], width=network.shortest)
            )
            vectors = nn.functional.embedding(cells, rows) * mask[..., None]
            features.append(network(Text(vectors, mask, ids[cells])))
        return torch.cat(features)[on(device, np.argsort(np.concatenate(groups)))]

    def report(self, findings: Findings) -> None:
        vectors = self.vectors
        findings.figures["vectors"] = {"source": vectors.options.source, "words": len(vectors.table) - 1}
