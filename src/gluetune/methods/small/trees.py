"""The backbone of the recursive networks, which compose a text's features along its parse tree.

All the nodes of one height, across the batch's trees, are computed in one call.
"""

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
from gluetune.methods.small.backbone import Network, WordBackbone, truncated_lengths
from gluetune.methods.small.options import VectorOptions
from gluetune.tasks.task import Example, Task
from gluetune.tasks.trees import Tree, balanced, parsed

#: The key under which a labelled pass notes the features, labels and examples of the phrases below the roots.
PHRASES = "phrases"
#: The key, in saved weights, of the table of each word's extra parameters.
_WORD_PARAMETERS = "own"
_INIT_STD = 0.05


class TreeNetwork(Network):
    """The base class of recursive networks, which define the state of a leaf and of a parent.

    A node's state is one vector, whose first `features` values are what the head reads.
    """

    #: How many trained values each word has beside its vector, such as the factors of MV-RNN's matrices.
    parameters_per_word = 0

    @classmethod
    def backbone(cls, options: Any, vectors: VectorOptions, task: Task) -> "TreeBackbone":
        return TreeBackbone(cls, options, vectors, task)

    def leaves(self, vectors: Tensor, word_parameters: Tensor) -> Tensor:
        """Return the words' states, `[words, state]`, from their vectors and their extra parameters."""
        raise NotImplementedError

    def parents(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the states of parent nodes, `[nodes, state]`, from those of their two children."""
        raise NotImplementedError


class Forest:
    """The nodes of several trees, numbered so that all the words come first, and then each level in turn."""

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
        pairs = number[np.concatenate(children)[order]]
        #: For each level above the words, the two children of each of its nodes, `[nodes, 2]`.
        self.levels: list[Indices] = np.split(pairs, np.cumsum(np.bincount(heights))[:-1])[1:]
        self.roots: Indices = number[firsts[1:] - 1]
        self.labels: Indices = np.concatenate([tree.labels for tree in trees])[order]
        self.tree: Indices = np.repeat(np.arange(len(trees)), np.diff(firsts))[order]


class TreeBackbone(WordBackbone):
    """A backbone that runs a `TreeNetwork` over each text's parse, and returns the root's features.

    A word's vector is the mean of its tokens'. A sequence's `types` hold the index of each token's word.
    """

    network: TreeNetwork

    def __init__(self, network: type[Network], options: Any, vectors: VectorOptions, task: Task) -> None:
        super().__init__(network, options, vectors, task)
        empty = torch.empty(0, self.network.parameters_per_word)
        self.register_parameter(_WORD_PARAMETERS, nn.Parameter(empty, requires_grad=False))
        self.phrase_dropout = Dropout(options.dropout)
        self.altered.add(_WORD_PARAMETERS)
        self._used_balanced_trees = False

    def prepare(self, lesson: Lesson) -> None:
        super().prepare(lesson)
        if not len(table := getattr(self, _WORD_PARAMETERS)):
            table.data = _INIT_STD * torch.randn(len(self.vectors.table), self.network.parameters_per_word)

    def lines(
        self, examples: Sequence[Example], texts: Sequence[Sequence[str]], max_length: int
    ) -> list[tuple[list[TokenSequence], bool]]:
        results = []
        for example, segments in zip(examples, texts, strict=True):
            whole = [self._tokenise_words(text, example.parse) for text in segments]
            lengths = [len(line.ids) for line in whole]
            kept = truncated_lengths(lengths, max_length)
            lines = [TokenSequence(s.ids[:n], s.types[:n]) for s, n in zip(whole, kept, strict=True)]
            results.append((lines, kept != lengths))
        return results

    def _tokenise_words(self, text: str, parse: str | None) -> TokenSequence:
        """Tokenise a text, or the words of its parse, and put each token's word index in `types`."""
        words = parsed(parse).words if parse else text.split()
        tokens = self.vectors.tokenizer.encode(" ".join(words), add_special_tokens=False)
        ends = list(accumulate(len(word) + 1 for word in words))
        types = [bisect_left(ends, stop + 1) for _, stop in tokens.offsets]
        if not parse:  # The tokeniser also splits words at punctuation, and in scripts with no spaces.
            keys = list(zip(types, tokens.word_ids, strict=True))
            numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
            types = [numbers[key] for key in keys]
        return TokenSequence(tokens.ids or [self.vectors.end_id], types or [0])

    def forward(self, run: Pass) -> Tensor:
        tokens, network, device = run.batch.source, self.network, self.vectors.table.device
        words = tokens.types[tokens.starts + tokens.lengths - 1] + 1
        examples = [run.batch.examples[index] for index in tokens.example]
        forest = Forest(list(map(self._tree, examples, words)))
        vectors, word_parameters = self._word_values(tokens, words)
        states = network.leaves(self.dropout(vectors), word_parameters)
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
        """Return the example's parse tree, or a balanced tree if it has none or its text was truncated."""
        if example.parse and len((tree := parsed(example.parse)).words) == words:
            return tree
        self._used_balanced_trees = True
        return balanced(words)

    def _word_values(self, tokens: Tokens, words: Indices) -> tuple[Tensor, Tensor]:
        """Return each word's vector and its extra parameters, both averaged over its tokens.

        `words` holds the number of words in each sequence.
        """
        table = getattr(self, _WORD_PARAMETERS)
        device, word = table.device, (np.cumsum(words) - words)[tokens.sequence_index] + tokens.types
        ids = self._count_and_move(tokens)
        weights = on(device, 1 / np.bincount(word).astype(np.float32)[word])
        vectors = self.vectors(ids)
        extra = [nn.functional.embedding(ids, table, sparse=True)] if table.numel() else []
        values = torch.cat([vectors, *extra], 1) * weights[:, None]
        means = values.new_zeros(words.sum(), values.shape[1]).index_add(0, on(device, word), values)
        return means[:, : vectors.shape[1]], means[:, vectors.shape[1] :]

    def report(self, findings: Findings) -> None:
        super().report(findings)
        if self._used_balanced_trees:
            message = "Some texts had no parse or were truncated, so they got a balanced binary tree instead."
            findings.warnings.append(Notice("balanced_trees", message))
