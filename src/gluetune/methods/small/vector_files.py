"""Word vectors in the text format of GloVe, word2vec and fastText: a word and its numbers on each line."""

import codecs
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from gluetune.analysis.terms import INVISIBLE
from gluetune.errors import UsageError

_LONGEST_LINE = 2**20
_LARGEST = float(np.finfo(np.float32).max)


def width_of(path: Path) -> int:
    width, _ = _opened(path)
    return width


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, NDArray[np.float32]]:
    """Return the vectors of the `wanted` words, which are in lower case and have no joiners.

    A word takes the vector of another such spelling only if it has none.
    """
    width, lines = _opened(path)
    found: dict[str, NDArray[np.float32]] = {}
    exact: set[str] = set()
    for number, fields in lines:
        spelled, values = fields[:-width], fields[-width:]
        # A few of GloVe's words have spaces in them.
        if not spelled or (len(spelled) > 1 and _is_number(spelled[-1])):
            raise _bad(path, f"line {number:,} has {len(fields) - 1} numbers, where the first has {width}")
        word = normalize("NFC", b" ".join(spelled).decode(errors="replace"))
        key = re.sub(INVISIBLE, "", word).lower()
        if key in wanted and key not in exact and (word == key or key not in found):
            if not all(map(_is_number, values)):
                raise _bad(path, f"line {number:,} has a value that is not a finite number")
            found[key] = np.array(values, dtype=np.float32)
            if word == key:
                exact.add(key)
    return found


def _opened(path: Path) -> tuple[int, Iterator[tuple[int, list[bytes]]]]:
    """The width, and the lines of vectors. word2vec and fastText begin with a count and the width."""
    lines = _lines(path)
    first = next(lines, None)
    if first and len(first[1]) == 2 and all(map(bytes.isdigit, first[1])):
        first = next(lines, None)
    if first is None:
        raise _bad(path, "it is empty")
    number, (_, *values) = first
    if not values or not all(map(_is_number, values)):
        raise _bad(path, f"line {number} is not a word followed by numbers, in UTF-8")
    return len(values), chain([first], lines)


def _lines(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """As bytes, which split only at ASCII white space."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                if fields := line.removeprefix(codecs.BOM_UTF8).split():
                    yield number, fields
    except OSError as error:
        raise _bad(path, f"it cannot be read ({error.strerror})") from None


def _is_number(field: bytes) -> bool:
    try:
        return abs(float(field)) < _LARGEST
    except ValueError:
        return False


def _bad(path: Path, cause: str) -> UsageError:
    return UsageError(
        "bad_vectors",
        f"{path} cannot give word vectors: {cause}. Give an unpacked text file, "
        "with a word and its numbers on each line.",
    )
