"""The words of any script, and the terms that TF-IDF counts.

Exports carry these functions as source, so they use the standard library alone.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence

# The soft hyphen, the joiners (ZWNJ, ZWJ and the word joiner) and emoji selectors only change a word's look.
INVISIBLE = "[\xad\u200c\u200d\u2060\ufe0e\ufe0f]"


def blocks(text: str) -> Iterator[str]:
    """Yield a text in pieces that end at white space, so that a huge one is never copied whole."""
    return (block[0] for block in re.finditer(r"\S.{0,10000}\S*", text, re.S))


def folded(text: str) -> str:
    """Return one spelling for a text, whatever its letter case and however its accents are composed."""
    decomposed = unicodedata.normalize("NFD", re.sub(INVISIBLE, "", text))
    return unicodedata.normalize("NFC", decomposed.casefold())


def marks_in(text: str) -> str:
    """Return a text's combining marks, such as Hindi's vowel signs, which `re` does not count as letters."""
    return "".join(sorted(mark for mark in set(text) if unicodedata.category(mark).startswith("M")))


def phrases(text: str, combining_marks: bool) -> Iterator[list[str]]:
    """Yield, for each block of a text, its words and its pairs of neighbouring words."""
    previous: list[str] = []
    for block in map(folded if combining_marks else str.casefold, blocks(text)):
        marks = marks_in(block) if combining_marks and not block.isascii() else ""
        words = re.findall(rf"\w[\w{marks}]*|[^\w\s]", block)
        chain = previous + words
        yield words + list(map(" ".join, zip(chain, chain[1:], strict=False)))  # noqa: RUF007
        previous = chain[-1:]


def phrase_ids(phrase: str, field: int) -> Iterator[int]:
    """Yield the hash of a word or a pair of words (even), and the hashes of a word's 2- to 5-grams (odd)."""
    yield 2 * zlib.crc32(phrase.encode(errors="replace"), field)
    if " " not in phrase:
        padded = f" {phrase} "
        for n in (2, 3, 4, 5):
            for at in range(len(padded) - n + 1):
                yield 2 * zlib.crc32(padded[at : at + n].encode(errors="replace"), field) + 1


def term_ids(fields: Sequence[str], combining_marks: bool = True) -> Iterator[int]:
    """Yield the hash of every term in a row's fields, once for each time that it occurs."""
    for field, text in enumerate(fields):
        for block in phrases(text, combining_marks):
            for phrase in block:
                yield from phrase_ids(phrase, field)
