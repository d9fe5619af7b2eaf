"""Decoding a text file line by line, with a sample of its start from which its format is detected."""

import io
import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, cast

from gluetune.data.tables import limits
from gluetune.errors import UsageError
from gluetune.messages import Notice

_SAMPLE_CHARACTERS = 1 << 22
_LONGEST_LAST_LINE = 1 << 20
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
#: The only one-byte encoding that is ever assumed, since the others cannot be told from it.
_ONE_BYTE = "cp1252"
_SAMPLE_BYTES = 1 << 22
# These options ask for the first encoding that decodes every byte. Left to judge which result looks
# likeliest, the library takes German for Central European, and UTF-8 with a recent emoji for Windows-1252.
_DETECTION_OPTIONS: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", _ONE_BYTE],
    "steps": 1,
    "chunk_size": 1,
    "threshold": math.inf,  # Otherwise a first character such as # counts as noise, and rules UTF-8 out.
    "preemptive_behaviour": False,
}


class TextFile:
    """A decoded text file that can be read once, with `lines` or `read`.

    `sample` holds its first few million characters, and `sample_is_all` says whether that is the whole file.
    """

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        self._stream = _decode(name, stream, encoding)
        self._rest = self._read_lines()
        self._head: list[str] = []
        size = 0
        while size < _SAMPLE_CHARACTERS and (line := next(self._rest, None)) is not None:
            self._head.append(line)
            size += len(line)
        self.sample_is_all = size < _SAMPLE_CHARACTERS
        # The last line is whole unless it is huge, as the only line of a JSON document may be.
        last = "".join(self._head[-1:])[: None if self.sample_is_all else _LONGEST_LAST_LINE]
        self.sample = "".join([*self._head[:-1], last])
        if 4 * self.sample.count("\0") > len(self.sample):  # It is a binary file, or UTF-16 without its mark.
            raise _undecodable(name, self._stream.encoding)

        assumed = None if encoding or self._stream.encoding == "utf-8" else self._stream.encoding
        #: What was inferred, for the "Reading" line.
        self.notes = [f"assuming --encoding {assumed}"] if assumed else []
        #: Warnings about the file. Its readers add to them.
        self.notices = [self._one_byte_notice()] if assumed == _ONE_BYTE else []

    def lines(self) -> Iterator[str]:
        """Yield the lines with their line ends, and refuse one that is longer than the limit."""
        for number, line in enumerate(chain(self._head, self._rest), 1):
            if len(line) > limits.LINE_CHARACTERS:
                raise limits.exceeded(
                    f"{self.name}, line {number}",
                    f"the line has more than {limits.LINE_CHARACTERS:,} characters",
                    "Shorten it.",
                )
            yield line

    def read(self) -> str:
        """Return the whole text."""
        return "".join(chain(self._head, self._rest))

    def detach(self) -> None:
        """Release the underlying stream, so that it is not closed along with this object."""
        cast(io.BufferedReader, self._stream.detach()).detach()

    def _read_lines(self) -> Iterator[str]:
        """Yield the lines, cutting any that is past the limit so that it cannot fill the memory."""
        number = 1
        try:
            for line in iter(partial(self._stream.readline, limits.LINE_CHARACTERS + 2), ""):
                number += line[-1] in "\r\n"
                # A byte-order mark starts a file, and so each part of files that were joined end to end.
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # The stream decodes many lines at a time.
                number += error.object.count(b"\n", 0, error.start)
            raise _undecodable(f"{self.name}, line {number}", self._stream.encoding) from None

    def _one_byte_notice(self) -> Notice:
        """Warn that Windows-1252 was assumed, and quote the first line on which that matters."""
        number, line = next((pair for pair in enumerate(self._head, 1) if not pair[1].isascii()), (1, ""))
        position = found.start() if (found := _NON_ASCII.search(line)) else 0
        excerpt = line[max(0, position - 30) : position + 50].rstrip("\r\n")
        return Notice(
            "assumed_encoding",
            f"{self.name} is not UTF-8, so it was read as Windows-1252, and line {number} has {excerpt!r}. "
            "If that is right, --encoding cp1252 says so. If it is garbled, name another --encoding; "
            "--encoding utf-8 finds the line of a damaged character.",
        )


def _decode(name: str, stream: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    """Wrap `stream` as text, in `encoding` or else in the one that charset-normalizer detects.

    Line ends are untouched, and `name` is what messages call the file. Detection sees only a sample, so that
    a file of any size can be streamed.
    """
    from charset_normalizer import from_bytes

    buffered = io.BufferedReader(cast(io.RawIOBase, stream), _SAMPLE_BYTES)
    if encoding is None:
        sample = buffered.peek()
        if len(sample) == _SAMPLE_BYTES and (end := max(map(sample.rfind, b'\n "'))) > 0:
            sample = sample[: end + end % 2]  # The library must not be given half of a character.
        if (match := from_bytes(sample, **_DETECTION_OPTIONS).best()) is None:
            raise _undecodable(name, "UTF-8, UTF-16 or Windows-1252")
        encoding = match.encoding.replace("_", "-")
    try:
        return io.TextIOWrapper(buffered, encoding, newline="")
    except LookupError:
        raise UsageError(
            "unknown_encoding", f"Unknown --encoding {encoding!r}. Use a name such as utf-8 or cp1252."
        ) from None


def _undecodable(place: str, encoding: str) -> UsageError:
    """Build the error for bytes at `place` that are not valid in `encoding`."""
    return UsageError(
        "bad_encoding",
        f"{place} is not {encoding} text. Correct the damaged character, save the file as UTF-8, or name "
        "its encoding with --encoding (such as latin-1, shift_jis or utf-16-le).",
    )
