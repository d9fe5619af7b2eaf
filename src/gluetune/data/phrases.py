"""Which rows are phrases of other rows. SST-2 trains on every phrase of its sentences' parse trees."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate


def sentences_and_phrases(texts: Sequence[str]) -> dict[int, list[int]]:
    """Map each row that no longer row contains to the rows that it contains, itself included.

    Containment is of whole words, whatever their case. The work grows with the number of rows, and with
    the square of a sentence's length.
    """
    rows_by_text = defaultdict(list)
    for row, text in enumerate(texts):
        rows_by_text[" ".join(text.casefold().split())].append(row)

    sentences: dict[int, list[int]] = {}
    contained: set[str] = set()
    # Longest first, so that a phrase is known as one before its own turn comes.
    for text in sorted(rows_by_text, key=len, reverse=True):
        if text not in contained:
            phrases = rows_by_text.keys() & _word_ngrams(text)
            contained |= phrases
            rows = sorted(row for phrase in phrases for row in rows_by_text[phrase])
            sentences.update(dict.fromkeys(rows_by_text[text], rows))
    return dict(sorted(sentences.items()))


def _word_ngrams(text: str) -> Iterator[str]:
    """Yield every sequence of consecutive words in `text`."""
    edges = [0, *accumulate(len(word) + 1 for word in text.split(" "))]
    return (text[start : end - 1] for first, start in enumerate(edges) for end in edges[first + 1 :])
