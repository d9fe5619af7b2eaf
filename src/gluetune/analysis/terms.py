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
    return (block[0] for block in re.finditer(r"\S.{0,50000}\S*", text, re.S))


def folded(text: str) -> str:
    """Return one spelling for a text, whatever its letter case and however its accents are composed."""
    decomposed = unicodedata.normalize("NFD", re.sub(INVISIBLE, "", text))
    return unicodedata.normalize("NFC", decomposed.casefold())


def marks_in(text: str) -> str:
    """Return a text's combining marks, such as Hindi's vowel signs, which `re` does not count as letters."""
    return "".join(sorted(mark for mark in set(text) if unicodedata.category(mark).startswith("M")))


def term_ids(fields: Sequence[str], combining_marks: bool = True) -> Iterator[int]:
    """Yield hashes of each field's words and word pairs (even), and of its words' 2- to 5-grams (odd)."""
    for position, text in enumerate(fields):
        previous = None
        for block in map(folded if combining_marks else str.casefold, blocks(text)):
            marks = marks_in(block) if combining_marks else ""
            for word in re.findall(rf"\w[\w{marks}]*|[^\w\s]", block):
                for term in [word, f"{previous} {word}"] if previous else [word]:
                    yield 2 * zlib.crc32(term.encode(errors="replace"), position)
                previous, padded = word, f" {word} "
                for n in (2, 3, 4, 5):
                    for at in range(len(padded) - n + 1):
                        yield 2 * zlib.crc32(padded[at : at + n].encode(errors="replace"), position) + 1
