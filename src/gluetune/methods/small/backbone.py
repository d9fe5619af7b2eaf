"""A network over word vectors, as a backbone."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.dropout import Dropout
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.core.batch import Tokens, TokenSequence, on
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Backbone, Findings, Lesson
from gluetune.core.model import Model
from gluetune.messages import Notice
from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vectors import Vectors
from gluetune.tasks.task import Example, Task

# Another call of a recurrent network costs more than another call of a transformer's layers.
_SHORTEST_SHARE = 0.5
_MOST_UNKNOWN_SHARE = 0.3


class Text(NamedTuple):
    """Lines, padded on the right."""

    #: `[lines, length, width]`, and zero in the padding.
    vectors: Tensor
    #: `[lines, length]`, true at real tokens. Every line has one.
    mask: Tensor
    ids: Tensor

    def zero_padded(self, count: int) -> "Text":
        """Return the lines with `count` zero vectors before and after each, which count as its tokens.

        A window then reads the first and last words in each of its positions. The zeros' id is -1.
        """
        pad = nn.functional.pad
        return Text(
            pad(self.vectors, (0, 0, count, count)),
            pad(self.mask, (2 * count, 0), value=True),
            pad(self.ids.masked_fill(~self.mask, -1), (count, count), value=-1),
        )


class Network(nn.Module):
    """Gives each line of a `Text` its features, whatever its padding."""

    features: int
    #: The length that a `Text` is padded to, at least.
    shortest = 1
    #: In training, it takes a batch's lines in one call, and not in groups of similar length.
    whole_batches = False
    #: As in `Backbone`.
    lightness = 1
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


def kept_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """Of a pair, the longer text is cut first, as an export's tokeniser does it.

    A tokeniser's own truncation also builds every pairing of the pieces that it cuts off.
    """
    kept = list(lengths)
    for done, at in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[at] = min(kept[at], room // (len(kept) - done))
        room -= kept[at]
    return kept


class WordBackbone(Backbone):
    def __init__(self, network: type[Network], options: Any, vectors: VectorOptions, task: Task) -> None:
        super().__init__()
        self.vectors = Vectors(vectors)
        self.network = network(options, self.vectors.width, task)
        self.lightness = self.network.lightness
        self.dropout = Dropout(options.input_dropout)
        self.altered = set(self.weights())
        self.requires_grad_(False)
        self._tokens_read = self._unknown_tokens = 0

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
    ) -> list[tuple[list[TokenSequence], bool]]:
        """For each example, a line for each of its one or two `texts`, and whether `most` tokens cut them."""
        flat, end = [text for own in texts for text in own], self.vectors.end
        encoded = iter(self.vectors.tokenizer.encode_batch_fast(flat, add_special_tokens=False))
        made = []
        for own in texts:
            whole = [next(encoded).ids for _ in own]
            lengths = list(map(len, whole))
            kept = kept_lengths(lengths, most - len(own))
            lines = [TokenSequence([*ids[:count], end]) for ids, count in zip(whole, kept, strict=True)]
            made.append((lines, kept != lengths))
        return made

    def forward(self, run: Pass) -> Tensor:
        tokens, network, device = run.batch.source, self.network, self.vectors.table.device
        ids = self._read(tokens)
        rows = self.dropout(self.vectors(ids))
        at_once = network.whole_batches and self.training
        groups = similar_lengths(tokens.lengths, device, 0.0 if at_once else _SHORTEST_SHARE)
        features = []
        for lines in groups:
            cells, mask = (
                on(device, own)
                for own in grid(tokens.starts[lines], tokens.lengths[lines], width=network.shortest)
            )
            vectors = nn.functional.embedding(cells, rows) * mask[..., None]
            features.append(network(Text(vectors, mask, ids[cells])))
        return torch.cat(features)[on(device, np.argsort(np.concatenate(groups)))]

    def _read(self, tokens: Tokens) -> Tensor:
        """The ids on the device, counted for the report."""
        self._tokens_read += int((tokens.ids != self.vectors.end).sum())
        self._unknown_tokens += int((tokens.ids == self.vectors.unknown).sum())
        return on(self.vectors.table.device, tokens.ids)

    def report(self, findings: Findings) -> None:
        vectors = self.vectors
        findings.figures["vectors"] = {"source": vectors.options.source, "words": vectors.end}
        if (share := self._unknown_tokens / max(1, self._tokens_read)) > _MOST_UNKNOWN_SHARE:
            message = (
                f"{share:.0%} of the words have no vector, so the model cannot tell them apart. "
                "Train a new one with a vectors.source that knows them."
            )
            findings.warnings.append(Notice("unknown_words", message))


def vectors_of(model: Model) -> Vectors:
    return cast(WordBackbone, model.backbone).vectors
