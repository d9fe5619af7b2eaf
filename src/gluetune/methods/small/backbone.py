"""The backbone of the small models, which looks up word vectors and runs a network over them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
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

# Sequences run in groups whose shortest is at least this fraction of the longest. That allows more padding
# than a transformer gets, because each extra call of a recurrent network costs more.
_MIN_LENGTH_RATIO = 0.5
_MAX_UNKNOWN_FRACTION = 0.3


class Text(NamedTuple):
    """A batch of sequences as word vectors, padded on the right."""

    #: `[sequences, length, width]`, and zero in the padding.
    vectors: Tensor
    #: `[sequences, length]`, true at real tokens. Every sequence has at least one.
    mask: Tensor
    #: `[sequences, length]`, the token ids.
    ids: Tensor

    def zero_padded(self, count: int) -> "Text":
        """Return the sequences with `count` zero vectors before and after each, which count as tokens.

        A filter then meets the first and last words in each of its positions. The zeros' id is -1.
        """
        pad = nn.functional.pad
        return Text(
            pad(self.vectors, (0, 0, count, count)),
            pad(self.mask, (2 * count, 0), value=True),
            pad(self.ids.masked_fill(~self.mask, -1), (count, count), value=-1),
        )


class Network(nn.Module):
    """The base class of the networks, which map word vectors to `[sequences, features]`.

    A sequence's features must not depend on its padding.
    """

    #: The width of its output.
    features: int
    #: Its input is padded to at least this length.
    shortest = 1
    #: Whether training gives it a whole batch in one call, and not in groups of similar length.
    whole_batches = False
    #: In prediction, a batch may hold this many times the usual number of tokens.
    inference_token_factor = 1
    #: Whether its features are already the classes' scores, from 0 to 1, with a `loss` for them.
    outputs_scores = False

    def __init__(self, options: Any, width: int, task: Task) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def backbone(cls, options: Any, vectors: VectorOptions, task: Task) -> "WordBackbone":
        """Return a backbone that runs this network. The small models' specs name this as their `build`."""
        return WordBackbone(cls, options, vectors, task)

    def loss(self, features: Tensor, gold: Tensor) -> Tensor:
        """Return each example's loss, `[examples]`. Only a network that sets `outputs_scores` has one."""
        raise NotImplementedError


def truncated_lengths(lengths: Sequence[int], budget: int) -> list[int]:
    """Return how many tokens each of one or two texts keeps, so that together they fit `budget`.

    The longer text is truncated first, as an exported tokeniser does it. The tokeniser's own truncation is
    not used, because it also builds every pairing of the pieces that it cuts off.
    """
    kept = list(lengths)
    for done, index in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[index] = min(kept[index], budget // (len(kept) - done))
        budget -= kept[index]
    return kept


class WordBackbone(Backbone):
    """A backbone that gives one row of features per text, from its word vectors and a `Network`."""

    def __init__(self, network: type[Network], options: Any, vectors: VectorOptions, task: Task) -> None:
        super().__init__()
        self.vectors = Vectors(vectors)
        self.network = network(options, self.vectors.width, task)
        self.inference_token_factor = self.network.inference_token_factor
        self.dropout = Dropout(options.input_dropout)
        self.altered = set(self.weights())
        self.requires_grad_(False)
        self._tokens_read = self._unknown_tokens = 0

    def weights(self) -> dict[str, nn.Parameter]:
        return self.state_dict(keep_vars=True)

    def prepare(self, lesson: Lesson) -> None:
        """Build the vocabulary and the word vectors from the data."""
        if not len(self.vectors.table):  # A warm start keeps the vocabulary of the earlier run.
            self.vectors.fill(texts_of(lesson.rows.examples), texts_of(lesson.scored))

    def lines(
        self, examples: Sequence[Example], texts: Sequence[Sequence[str]], max_length: int
    ) -> list[tuple[list[TokenSequence], bool]]:
        """Tokenise the examples' texts, truncate them, and end each with the end-of-text token.

        Args:
            examples: The examples, whose parses a tree model needs.
            texts: The one or two texts of each example.
            max_length: The most tokens that an example may have.

        Returns:
            For each example, its token sequences and whether any was truncated.
        """
        flat, end = list(chain.from_iterable(texts)), self.vectors.end_id
        encoded = iter(self.vectors.tokenizer.encode_batch_fast(flat, add_special_tokens=False))
        results = []
        for segments in texts:
            token_ids = [next(encoded).ids for _ in segments]
            lengths = list(map(len, token_ids))
            kept = truncated_lengths(lengths, max_length - len(segments))
            lines = [TokenSequence([*ids[:count], end]) for ids, count in zip(token_ids, kept, strict=True)]
            results.append((lines, kept != lengths))
        return results

    def forward(self, run: Pass) -> Tensor:
        tokens, network, device = run.batch.source, self.network, self.vectors.table.device
        ids = self._count_and_move(tokens)
        embedded = self.dropout(self.vectors(ids))
        one_group = network.whole_batches and self.training
        groups = similar_lengths(tokens.lengths, device, 0.0 if one_group else _MIN_LENGTH_RATIO)
        features = []
        for group in groups:
            padded = grid(tokens.starts[group], tokens.lengths[group], width=network.shortest)
            cells, mask = (on(device, array) for array in padded)
            vectors = nn.functional.embedding(cells, embedded) * mask[..., None]
            features.append(network(Text(vectors, mask, ids[cells])))
        return torch.cat(features)[on(device, np.argsort(np.concatenate(groups)))]

    def _count_and_move(self, tokens: Tokens) -> Tensor:
        """Return the token ids on the model's device, and count the unknown ones for the report."""
        self._tokens_read += int((tokens.ids != self.vectors.end_id).sum())
        self._unknown_tokens += int((tokens.ids == self.vectors.unknown_id).sum())
        return on(self.vectors.table.device, tokens.ids)

    def report(self, findings: Findings) -> None:
        """Record where the vectors came from, and warn if many of the words had none."""
        vectors = self.vectors
        findings.figures["vectors"] = {"source": vectors.options.source, "words": vectors.end_id}
        if (fraction := self._unknown_tokens / max(1, self._tokens_read)) > _MAX_UNKNOWN_FRACTION:
            message = (
                f"{fraction:.0%} of the words have no vector, so the model cannot tell them apart. "
                "Train a new one with a vectors.source that knows them."
            )
            findings.warnings.append(Notice("unknown_words", message))


def texts_of(examples: Iterable[Example]) -> Iterator[str]:
    return (text for example in examples for text in example.fields.values())


def vectors_of(model: Model) -> Vectors:
    return cast(WordBackbone, model.backbone).vectors
