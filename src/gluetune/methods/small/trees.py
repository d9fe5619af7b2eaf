"""Networks that build a text's features from its phrases', a whole level of every tree at a time."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.dropout import Dropout
from gluetune.core.batch import Indices, Tokens, TokenSequence, on
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Findings, Lesson
from gluetune.messages import Notice
from gluetune.methods.small.backbone import Network, WordBackbone, kept_lengths
from gluetune.methods.small.options import VectorOptions
from gluetune.tasks.task import Example, Task
from gluetune.tasks.trees import Tree, balanced, parsed

#: In a labelled pass's notes: the features, labels and examples of the labelled phrases below the roots.
PHRASES = "phrases"
_OWN_SPREAD = 0.05


class TreeNetwork(Network):
    """A node's state is one row, whose first `features` values are what a head reads."""

    #: How many trained values each word has beside its vector.
    own_values = 0

    @classmethod
    def backbone(cls, options: Any, vectors: VectorOptions, task: Task) -> "TreeBackbone":
        return TreeBackbone(cls, options, vectors, task)

    def leaves(self, vectors: Tensor, own: Tensor) -> Tensor:
        raise NotImplementedError

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        raise NotImplementedError


class Forest:
    """The nodes of several trees, numbered so that every word comes first and then each level in turn."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        firsts = np.cumsum([0, *(len(tree.labels) for tree in trees)])
        heights = np.concatenate([tree.heights for tree in trees])
        order = np.argsort(heights, kind="stable")
        number = np.argsort(order)
        children = [
            np.pad(np.array(tree.children, dtype=np.int64).reshape(-1, 2), [(len(tree.words), 0), (0, 0)])
            + first
            for tree, first in zip(trees, firsts, strict=False)
        ]
        #: Per level above the words, `[nodes, 2]`.
        self.levels: list[Indices] = np.split(
            number[np.concatenate(children)[order]], np.cumsum(np.bincount(heights))[:-1]
        )[1:]
        self.roots: Indices = number[firsts[1:] - 1]
        self.labels: Indices = np.concatenate([tree.labels for tree in trees])[order]
        self.tree: Indices = np.repeat(np.arange(len(trees)), np.diff(firsts))[order]


class TreeBackbone(WordBackbone):
    """A word is the mean of its tokens. A line's `types` say which word each token is of."""

    network: TreeNetwork

    def __init__(self, network: type[Network], options: Any, vectors: VectorOptions, task: Task) -> None:
        super().__init__(network, options, vectors, task)
        self.own = nn.Parameter(torch.empty(0, self.network.own_values), requires_grad=False)
        self.phrase_dropout = Dropout(options.dropout)
        self.altered.add("own")
        self._made_up_trees = False

    def prepare(self, lesson: Lesson) -> None:
        super().prepare(lesson)
        if not len(self.own):
            self.own.data = _OWN_SPREAD * torch.randn(len(self.vectors.table), self.network.own_values)

    def lines(
        self, examples: Sequence[Example], texts: Sequence[Sequence[str]], most: int
    ) -> list[tuple[list[TokenSequence], bool]]:
        made = []
        for example, own in zip(examples, texts, strict=True):
            whole = [self._line(text, example.parse) for text in own]
            lengths = [len(line.ids) for line in whole]
            kept = kept_lengths(lengths, most)
            lines = [
                TokenSequence(line.ids[:count], line.types[:count])
                for line, count in zip(whole, kept, strict=True)
            ]
            made.append((lines, kept != lengths))
        return made

    def _line(self, text: str, parse: str | None) -> TokenSequence:
        words = parsed(parse).words if parse else text.split()
        tokens = self.vectors.tokenizer.encode(" ".join(words), add_special_tokens=False)
        ends = list(accumulate(len(word) + 1 for word in words))
        types = [bisect_left(ends, stop + 1) for _, stop in tokens.offsets]
        if not parse:  # The tokeniser also parts words at punctuation, and in scripts with no spaces.
            places: dict[object, int] = {}
            types = [
                places.setdefault(word, len(places)) for word in zip(types, tokens.word_ids, strict=True)
            ]
        return TokenSequence(tokens.ids or [self.vectors.end], types or [0])

    def forward(self, run: Pass) -> Tensor:
        tokens, network, device = run.batch.source, self.network, self.vectors.table.device
        words = tokens.types[tokens.starts + tokens.lengths - 1] + 1
        forest = Forest(
            [
                self._tree(run.batch.examples[row], count)
                for row, count in zip(tokens.example, words, strict=True)
            ]
        )
        vectors, own = self._word_values(tokens, words)
        states = network.leaves(self.dropout(vectors), own)
        for level in forest.levels:
            left, right = nn.functional.embedding(on(device, level.T), states)
            states = torch.cat([states, network.parents(left, right).to(states.dtype)])
        features = states[:, : network.features]
        phrases = np.setdiff1d(np.flatnonzero(forest.labels >= 0), forest.roots)
        if run.batch.labelled and len(phrases):
            run.notes[PHRASES] = [
                self.phrase_dropout(features[on(device, phrases)]),
                on(device, forest.labels[phrases]),
                on(device, tokens.example[forest.tree[phrases]]),
            ]
        return features[on(device, forest.roots)]

    def _tree(self, example: Example, words: int) -> Tree:
        """A text that was cut no longer fits its parse."""
        if example.parse and len((tree := parsed(example.parse)).words) == words:
            return tree
        self._made_up_trees = True
        return balanced(words)

    def _word_values(self, tokens: Tokens, words: Indices) -> tuple[Tensor, Tensor]:
        device, word = self.own.device, (np.cumsum(words) - words)[tokens.line] + tokens.types
        ids, shares = self._read(tokens), on(device, 1 / np.bincount(word).astype(np.float32)[word])
        vectors = self.vectors(ids)
        own = [nn.functional.embedding(ids, self.own, sparse=True)] if self.own.numel() else []
        values = torch.cat([vectors, *own], 1) * shares[:, None]
        means = values.new_zeros(words.sum(), values.shape[1]).index_add(0, on(device, word), values)
        return means[:, : vectors.shape[1]], means[:, vectors.shape[1] :]

    def report(self, findings: Findings) -> None:
        super().report(findings)
        if self._made_up_trees:
            message = "Texts that had no parse, or were cut, got a balanced tree, which knows no grammar."
            findings.warnings.append(Notice("balanced_trees", message))
