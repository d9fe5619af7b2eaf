"""A stream of bytes as text."""

import io
from collections.abc import Iterator
from typing import IO, Any

from gluetune.data.tables import limits
from gluetune.errors import UsageError

_SAMPLE_BYTES = 1 << 22
# The first of these that decodes every byte. Left to judge which result looks likeliest, the library
# takes German for Central European, and UTF-8 with a recent emoji for Windows-1252.
_CHOICE: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
    "preemptive_behaviour": False,
}


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since standard input cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


class Text:
    """Read it once, by `lines` or `read`. `sample` is its first few megabytes, in whole lines."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        from charset_normalizer import from_bytes

        start = sample = stream.read(_SAMPLE_BYTES)
        self.name = name
        self.sample_is_all = len(start) < _SAMPLE_BYTES
        if not self.sample_is_all and (end := start.rfind(b"\n")) > 0:
            sample = start[: end + end % 2]  # An even length keeps UTF-16 whole.
        self.notes: list[str] = []
        if encoding is None:
            match = from_bytes(sample, **_CHOICE).best()
            if match is None:
                raise self._undecodable("UTF-8, UTF-16 or Windows-1252")
            encoding = match.encoding
            if encoding != "utf_8":
                self.notes.append(f"assuming --encoding {encoding.replace('_', '-')}")
        try:
            self._stream = io.TextIOWrapper(io.BufferedReader(_Rewound(start, stream)), encoding, newline="")
            self.sample = sample.decode(encoding, "replace").removeprefix("\ufeff")
        except LookupError:
            raise UsageError(
                "unknown_encoding", f"Unknown --encoding {encoding!r}. Use a name such as utf-8 or cp1252."
            ) from None
        if 4 * self.sample.count("\0") > len(self.sample):
            raise self._undecodable(self._stream.encoding)

    def lines(self) -> Iterator[str]:
        number = 0
        try:
            while line := self._stream.readline(limits.LINE_CHARACTERS + 1):
                number += 1
                if len(line) > limits.LINE_CHARACTERS:
                    raise limits.exceeded(
                        f"{self.name}, line {number}",
                        f"the line has more than {limits.LINE_CHARACTERS:,} characters",
                        "Shorten it.",
                    )
                # Files that were joined end to end have a byte-order mark at each seam.
                yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise self._undecodable(self._stream.encoding, f" from about line {number + 1}") from None

    def read(self) -> str:
        try:
            return self._stream.read().removeprefix("\ufeff")
        except UnicodeError:
            raise self._undecodable(self._stream.encoding) from None

    def _undecodable(self, encoding: str, place: str = "") -> UsageError:
        return UsageError(
            "bad_encoding",
            f"{self.name} is not {encoding} text{place}. "
            "Name its encoding with --encoding (such as shift_jis or utf-16-le), or save it as UTF-8.",
        )
