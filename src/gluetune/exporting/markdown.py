"""Keeping users' names and the run's messages as text in a model card."""

import re


def as_code(text: object) -> str:
    """Return text as a code span on one line, where neither Markdown nor HTML is read."""
    line = _one_line(str(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def as_prose(text: str) -> str:
    """Return text on one line, with whatever Markdown or HTML would read as markup escaped."""
    return re.sub(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
