"""Counting the terms of many rows at once.

Most words recur, so each distinct one is hashed into its n-grams once. A row's counts are then the product of
two sparse matrices: rows by phrases, and phrases by terms.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from gluetune.analysis.terms import phrase_ids, phrases, term_ids

Hashes = NDArray[np.int64]
#: A row's texts, one for each of the task's inputs.
Fields = Sequence[str]

# A row of this many characters is counted as a stream, so that only its distinct terms take memory.
_HUGE_ROW = 100_000


class TermCounts(NamedTuple):
    """How often each of the sorted `terms` occurs in each row, as a sparse `[rows, terms]` matrix."""

    terms: Hashes
    matrix: sparse.csr_array

    def over(self, vocabulary: Hashes) -> sparse.csr_array:
        """Return the counts with a column for each term of a sorted `vocabulary`, and for no other."""
        columns = np.searchsorted(vocabulary, self.terms).clip(max=len(vocabulary) - 1)
        known = vocabulary[columns] == self.terms
        return self.matrix @ _ones(columns[known], np.r_[0, known.cumsum()], len(vocabulary))


def count_terms(
    rows: Sequence[Fields], combining_marks: bool, needed: Hashes | None = None
) -> Iterator[TermCounts]:
    """Yield the counts of consecutive groups of `rows`. Terms that are not `needed` may be left out."""
    for is_huge, group in groupby(rows, lambda fields: sum(map(len, fields)) >= _HUGE_ROW):
        if is_huge:
            yield from (_count_huge(fields, combining_marks, needed) for fields in group)
        else:
            yield _count_together(list(group), combining_marks)


def _count_together(rows: Sequence[Fields], combining_marks: bool) -> TermCounts:
    numbers = count()
    by_field: list[dict[str, int]] = [defaultdict(numbers.__next__) for _ in rows[0]]
    occurrences, row_ends = array("i"), [0]
    for fields in rows:
        for text, numbered in zip(fields, by_field, strict=True):
            for block in phrases(text, combining_marks):
                occurrences.extend(map(numbered.__getitem__, block))
        row_ends.append(len(occurrences))
    ids, phrase_ends = array("q"), [0]
    for field, numbered in enumerate(by_field):
        for phrase in numbered:
            ids.extend(phrase_ids(phrase, field))
            phrase_ends.append(len(ids))
    terms, columns = np.unique(ids, return_inverse=True)
    # Phrases were numbered as they came, and have now been hashed field by field.
    order = [number for numbered in by_field for number in numbered.values()]
    in_rows = _ones(np.argsort(order)[np.asarray(occurrences)], row_ends, len(order))
    return TermCounts(terms, in_rows @ _ones(columns, phrase_ends, len(terms)))


def _count_huge(fields: Fields, combining_marks: bool, needed: Hashes | None) -> TermCounts:
    ids = term_ids(fields, combining_marks)
    counts = Counter(ids if needed is None else filter(set(needed.tolist()).__contains__, ids))
    terms = sorted(counts)
    row = np.array([[counts[term] for term in terms]], dtype=np.float32)
    return TermCounts(np.array(terms, dtype=np.int64), sparse.csr_array(row))


def _ones(columns: ArrayLike, row_ends: ArrayLike, width: int) -> sparse.csr_array:
    """Return a matrix with a one at each of `columns`, which may repeat, cut into rows at `row_ends`."""
    indices, ends = np.asarray(columns, dtype=np.int32), np.asarray(row_ends, dtype=np.int32)
    return sparse.csr_array((np.ones(len(indices), np.float32), indices, ends), shape=(len(ends) - 1, width))
