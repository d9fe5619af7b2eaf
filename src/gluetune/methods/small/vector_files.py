"""Reading GloVe, word2vec and fastText text files, which have a word and its vector on each line."""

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

_MAX_LINE_BYTES = 2**20
_LARGEST = float(np.finfo(np.float32).max)


def width_of(path: Path) -> int:
    """Return the width of the vectors in a file, reading only its first lines."""
    return _open_vectors(path)[0]


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, NDArray[np.float32]]:
    """Read the vectors of the `wanted` words from a file, leaving out words that it lacks.

    `wanted` is in lower case and without invisible characters such as joiners. A word takes the vector of a
    spelling that differs in those ways only if the file lacks the exact one.
    """
    width, lines = _open_vectors(path)
    found: dict[str, NDArray[np.float32]] = {}
    exact: set[str] = set()
    for number, fields in lines:
        word_parts, values = fields[:-width], fields[-width:]
        # A few of GloVe's words have spaces in them.
        if not word_parts or (len(word_parts) > 1 and _is_number(word_parts[-1])):
            raise _refusal(
                path, f"line {number:,} has {len(fields) - 1} numbers, where the first has {width}"
            )
        word = normalize("NFC", b" ".join(word_parts).decode(errors="replace"))
        key = re.sub(INVISIBLE, "", word).lower()
        if key in wanted and key not in exact and (word == key or key not in found):
            if not all(map(_is_number, values)):
                raise _refusal(path, f"line {number:,} has a value that is not a finite number")
            found[key] = np.array(values, dtype=np.float32)
            if word == key:
                exact.add(key)
    return found


def _open_vectors(path: Path) -> tuple[int, Iterator[tuple[int, list[bytes]]]]:
    """Return the vectors' width and the file's lines, after any header of word2vec or fastText."""
    lines = _lines(path)
    first = next(lines, None)
    if first and len(first[1]) == 2 and all(map(bytes.isdigit, first[1])):
        first = next(lines, None)
    if first is None:
        raise _refusal(path, "it is empty")
    number, (_, *values) = first
    if not values or not all(map(_is_number, values)):
        raise _refusal(path, f"line {number} is not a word followed by numbers, in UTF-8")
    return len(values), chain([first], lines)


def _lines(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the number and the fields of each non-blank line, as bytes so that only ASCII spaces split."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if fields := line.removeprefix(codecs.BOM_UTF8).split():
                    yield number, fields
    except OSError as error:
        raise _refusal(path, f"it cannot be read ({error.strerror})") from None


def _is_number(field: bytes) -> bool:
    """Return whether the field is a number that is finite in fp32."""
    try:
        return abs(float(field)) < _LARGEST
    except ValueError:
        return False


def _refusal(path: Path, cause: str) -> UsageError:
    return UsageError(
        "bad_vectors",
        f"{path} cannot give word vectors: {cause}. Give an unpacked text file, "
        "with a word and its numbers on each line.",
    )
