"""Other ways to cut a text into a tokeniser's subwords."""

import json
import random
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from gluetune.core.seeds import derive
from gluetune.errors import UsageError

Ids = tuple[int, ...]
#: Each word's cuts are drawn once, this many times, and every text that has the word draws among them.
_CUTS_PER_WORD = 100


class Sampler:
    """BPE-dropout (Provilkov et al. 2020) or, for other vocabularies, MaxMatch-dropout (Hiraoka 2022).

    The tokenizers library has the first, but cannot seed it.
    """

    def __init__(self, tokenizer: Any, dropout: float, seed: int) -> None:
        if not tokenizer.is_fast:
            raise UsageError("unsupported", f"subregweigh cannot look into a {type(tokenizer).__name__}.")
        self._backend, self._dropout, self._seed = tokenizer.backend_tokenizer, dropout, seed
        described = json.loads(self._backend.to_str())["model"]
        special = set(tokenizer.all_special_tokens)
        self._ids = {token: id for token, id in tokenizer.get_vocab().items() if token not in special}
        self._ranks = {tuple(pair): rank for rank, pair in enumerate(described.get("merges", ()))}
        self._continuing = described.get("continuing_subword_prefix") or ""
        self._cuts = cache(self._draw_cuts)

    def draw(self, text: str, count: int, draws: np.random.Generator) -> list[Ids]:
        backend = self._backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = (
            [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
            if backend.pre_tokenizer
            else [text]
        )
        cuts = list(map(self._cuts, words))
        chosen = draws.integers(_CUTS_PER_WORD, size=(count, len(words))).tolist()
        return [tuple(id for own, at in zip(cuts, row, strict=True) for id in own[at]) for row in chosen]

    def _draw_cuts(self, word: str) -> list[Ids]:
        draws, cut = random.Random(derive(self._seed, word)), self._merged if self._ranks else self._matched
        usual = tuple(token.id for token in self._backend.model.tokenize(word))
        drawn = ([self._ids.get(piece, -1) for piece in cut(word, draws)] for _ in range(_CUTS_PER_WORD))
        return [usual if -1 in ids else tuple(ids) for ids in drawn]

    def _merged(self, word: str, draws: random.Random) -> list[str]:
        pieces = list(word)
        while open_merges := [
            (self._ranks[pair], at)
            for at, pair in enumerate(pairwise(pieces))
            if pair in self._ranks and draws.random() >= self._dropout
        ]:
            _, at = min(open_merges)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return pieces

    def _matched(self, word: str, draws: random.Random) -> list[str]:
        pieces, start = [], 0
        while start < len(word):
            lead = self._continuing if start else ""
            matches = (end for end in range(len(word), start + 1, -1) if lead + word[start:end] in self._ids)
            end = next((end for end in matches if draws.random() >= self._dropout), start + 1)
            pieces.append(lead + word[start:end])
            start = end
        return pieces
