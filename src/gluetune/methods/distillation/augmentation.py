"""Altered copies of texts, for a teacher to answer (after Tang et al. 2019).

They mask words and swap them within a part of speech. With no tagger and no mask token to count on, a word is
here dropped, or swapped for one that follows the same word elsewhere in the rows.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gluetune.core.seeds import derive
from gluetune.tasks.task import Example

_DROPPED, _SWAPPED, _EXCERPTED, _LONGEST_EXCERPT = 0.1, 0.1, 0.25, 5


def altered_copies(rows: Sequence[Example], copies: int, seed: int) -> list[Example]:
    """Unlabelled, and all new. Rows that point into their own text, or carry choices, are not copied."""
    rows = [row for row in rows if copies and not (row.spans or row.choices)]
    followers = defaultdict(list)
    for words in (text.split() for row in rows for text in row.fields.values()):
        for before, word in zip(["", *words], words, strict=False):
            followers[before].append(word)
    draws = random.Random(derive(seed, "copies"))
    seen, made = {tuple(row.fields.values()) for row in rows}, []
    for row in rows:
        for copy in range(copies):
            fields = {name: _altered(text, followers, draws) for name, text in row.fields.items()}
            if (texts := tuple(fields.values())) not in seen:
                seen.add(texts)
                made.append(replace(row, id=f"{row.id} copy {copy}", fields=fields, label=None, parse=None))
    return made


def _altered(text: str, followers: Mapping[str, Sequence[str]], draws: random.Random) -> str:
    words, kept = text.split(), []
    for before, word in zip(["", *words], words, strict=False):
        if (chance := draws.random()) >= _DROPPED:
            kept.append(draws.choice(followers[before]) if chance < _DROPPED + _SWAPPED else word)
    if kept and draws.random() < _EXCERPTED:
        size = draws.randint(1, min(len(kept), _LONGEST_EXCERPT))
        start = draws.randint(0, len(kept) - size)
        kept = kept[start : start + size]
    return " ".join(kept) or text
