"""A text file that is read once, and a sample of its start to tell its form by."""

import re
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import chain
from typing import IO, cast

from gluetune.data.tables import limits
from gluetune.data.tables.decoding import ONE_BYTE, decode, undecodable
from gluetune.messages import Notice

_SAMPLE_CHARACTERS = 1 << 22
_LONGEST_LAST_LINE = 1 << 20
_NON_ASCII = re.compile(r"[^\x00-\x7f]")


class Text:
    """Read it once, by `lines` or by `read`. `sample` holds its first few million characters."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        self._stream = decode(name, stream, encoding)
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
            raise undecodable(name, self._stream.encoding)

        assumed = None if encoding or self._stream.encoding == "utf-8" else self._stream.encoding
        #: What was inferred, for the "Reading" line.
        self.notes = [f"assuming --encoding {assumed}"] if assumed else []
        #: Warnings about the file. Its readers add to them.
        self.notices = [self._one_byte_notice()] if assumed == ONE_BYTE else []

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(chain(self._head, self._rest), 1):
            if len(line) > limits.LINE_CHARACTERS:
                raise limits.exceeded(
                    f"{self.name}, line {number}",
                    f"the line has more than {limits.LINE_CHARACTERS:,} characters",
                    "Shorten it.",
                )
            yield line

    def read(self) -> str:
        return "".join(chain(self._head, self._rest))

    def detach(self) -> None:
        """Let go of the stream, which is otherwise closed with this object."""
        cast(BufferedReader, self._stream.detach()).detach()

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
            raise undecodable(f"{self.name}, line {number}", self._stream.encoding) from None

    def _one_byte_notice(self) -> Notice:
        number, line = next((each for each in enumerate(self._head, 1) if not each[1].isascii()), (1, ""))
        at = found.start() if (found := _NON_ASCII.search(line)) else 0
        excerpt = line[max(0, at - 30) : at + 50].rstrip("\r\n")
        return Notice(
            "assumed_encoding",
            f"{self.name} is not UTF-8, so it was read as Windows-1252, and line {number} has {excerpt!r}. "
            "If that is right, --encoding cp1252 says so. If it is garbled, name another --encoding; "
            "--encoding utf-8 finds the line of a damaged character.",
        )
