"""Subword regularisation: random tokenisations of a text within a tokeniser's vocabulary."""

import json
import random
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from gluetune.core.seeds import derive
from gluetune.errors import UsageError

Ids = tuple[int, ...]
#: This many segmentations of a word are sampled once, and every text that has the word draws among them.
_SAMPLES_PER_WORD = 100


class SubwordSampler:
    """Samples tokenisations by BPE-dropout (Provilkov et al. 2020) or MaxMatch-dropout (Hiraoka 2022).

    The second serves vocabularies without merges. The tokenizers library has the first, but cannot seed it.
    """

    def __init__(self, tokenizer: Any, dropout: float, seed: int) -> None:
        if not tokenizer.is_fast:
            raise UsageError("unsupported", "subregweigh needs a fast tokeniser. Choose another --model.")
        self._backend, self._dropout, self._seed = tokenizer.backend_tokenizer, dropout, seed
        config = json.loads(self._backend.to_str())["model"]
        special = set(tokenizer.all_special_tokens)
        self._ids = {token: id for token, id in tokenizer.get_vocab().items() if token not in special}
        self._ranks = {tuple(pair): rank for rank, pair in enumerate(config.get("merges", ()))}
        self._continuation_prefix = config.get("continuing_subword_prefix") or ""
        self._segmentations = cache(self._sample_segmentations)

    def draw(self, text: str, count: int, rng: np.random.Generator) -> list[Ids]:
        """Return `count` random tokenisations of `text`, each as token ids without special tokens."""
        backend = self._backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = [text]
        if backend.pre_tokenizer:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        by_word = list(map(self._segmentations, words))
        chosen = rng.integers(_SAMPLES_PER_WORD, size=(count, len(words))).tolist()
        return [
            tuple(id for of_word, i in zip(by_word, row, strict=True) for id in of_word[i]) for row in chosen
        ]

    def _sample_segmentations(self, word: str) -> list[Ids]:
        """Sample segmentations of a word. One that leaves the vocabulary is replaced by the default one."""
        rng = random.Random(derive(self._seed, word))
        segment = self._bpe_dropout if self._ranks else self._maxmatch_dropout
        default = tuple(token.id for token in self._backend.model.tokenize(word))
        drawn = ([self._ids.get(token, -1) for token in segment(word, rng)] for _ in range(_SAMPLES_PER_WORD))
        return [default if -1 in ids else tuple(ids) for ids in drawn]

    def _bpe_dropout(self, word: str, rng: random.Random) -> list[str]:
        """Segment a word by BPE, skipping each possible merge with the dropout probability."""
        subwords = list(word)
        while merges := [
            (self._ranks[pair], index)
            for index, pair in enumerate(pairwise(subwords))
            if pair in self._ranks and rng.random() >= self._dropout
        ]:
            _, index = min(merges)
            subwords[index : index + 2] = [subwords[index] + subwords[index + 1]]
        return subwords

    def _maxmatch_dropout(self, word: str, rng: random.Random) -> list[str]:
        """Segment a word by longest match first, skipping each match with the dropout probability."""
        subwords, start = [], 0
        while start < len(word):
            mark = self._continuation_prefix if start else ""
            ends = (end for end in range(len(word), start + 1, -1) if mark + word[start:end] in self._ids)
            end = next((end for end in ends if rng.random() >= self._dropout), start + 1)
            subwords.append(mark + word[start:end])
            start = end
        return subwords
