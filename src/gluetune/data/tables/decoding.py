"""Decoding a stream of bytes, in the encoding that the user names or that charset-normalizer finds."""

import io
from typing import IO, Any, cast

from gluetune.errors import UsageError

#: The only one-byte encoding that is ever assumed, since the others cannot be told from it.
ONE_BYTE = "cp1252"
_SAMPLE_BYTES = 1 << 22
# These options ask for the first encoding that decodes every byte. Left to judge which result looks
# likeliest, the library takes German for Central European, and UTF-8 with a recent emoji for Windows-1252.
_CHOICE: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", ONE_BYTE],
    "steps": 1,
    "chunk_size": 1,
    "preemptive_behaviour": False,
}


def decode(name: str, stream: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    """Return `stream` as text, with its line ends untouched. `name` is what messages call it.

    The library sees only a sample, so that a file of any size can be streamed.
    """
    from charset_normalizer import from_bytes

    buffered = io.BufferedReader(cast(io.RawIOBase, stream), _SAMPLE_BYTES)
    if encoding is None:
        sample = buffered.peek()
        if len(sample) == _SAMPLE_BYTES and (end := max(map(sample.rfind, b'\n "'))) > 0:
            sample = sample[: end + end % 2]  # The library must not be given half of a character.
        if (match := from_bytes(sample, **_CHOICE).best()) is None:
            raise undecodable(name, "UTF-8, UTF-16 or Windows-1252")
        encoding = match.encoding.replace("_", "-")
    try:
        return io.TextIOWrapper(buffered, encoding, newline="")
    except LookupError:
        raise UsageError(
            "unknown_encoding", f"Unknown --encoding {encoding!r}. Use a name such as utf-8 or cp1252."
        ) from None


def undecodable(place: str, encoding: str) -> UsageError:
    return UsageError(
        "bad_encoding",
        f"{place} is not {encoding} text. Correct the damaged character, save the file as UTF-8, or name "
        "its encoding with --encoding (such as latin-1, shift_jis or utf-16-le).",
    )
