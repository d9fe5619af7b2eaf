"""Finding the characters that WSC means by a word index and a phrase."""

import re
from string import punctuation


def align(text: str, word_index: int, phrase: str) -> tuple[int, int] | None:
    """The occurrence of `phrase` nearest to word `word_index`, if it occurs.

    WSC's phrases differ from its texts in case, white space and outer punctuation, and an index can be
    one word off, so neither the phrase nor the index is enough alone.
    """
    words = phrase.strip().strip(punctuation).split()
    if not words:
        return None
    pattern = r"(?<!\w)" + r"\s+".join(map(re.escape, words)) + r"(?!\w)"
    expected, _ = words_at(text, word_index, 1)
    occurrences = (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))
    return min(occurrences, key=lambda span: abs(span[0] - expected), default=None)


def words_at(text: str, word_index: int, count: int) -> tuple[int, int]:
    """The characters of `count` space-separated words. An index outside the text means its nearest word."""
    words = text.split(" ")
    first = max(0, min(word_index, len(words) - 1))
    start = sum(len(word) + 1 for word in words[:first])
    return start, start + len(" ".join(words[first : first + count]))
