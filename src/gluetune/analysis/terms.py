"""The terms that TF-IDF counts. Exports carry `term_ids` as source, so it uses the standard library alone."""

import re
import zlib
from collections.abc import Sequence


def term_ids(fields: Sequence[str]) -> list[int]:
    """Hashes of each field's words and word pairs (even), and of its words' 2- to 5-grams (odd)."""
    ids = []
    for position, text in enumerate(fields):
        words = re.findall(r"\w+|[^\w\s]", text.casefold())
        pairs = [f"{first} {second}" for first, second in zip(words, words[1:], strict=False)]  # noqa: RUF007
        padded = [f" {word} " for word in words]
        grams = [
            word[at : at + n] for word in padded for n in (2, 3, 4, 5) for at in range(len(word) - n + 1)
        ]
        for kind, terms in enumerate((words + pairs, grams)):
            ids += [2 * zlib.crc32(term.encode(errors="replace"), position) + kind for term in terms]
    return ids
