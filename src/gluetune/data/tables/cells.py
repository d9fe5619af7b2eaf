"""What one cell holds. Files type their cells differently, so `3`, `3.0` and `"3"` must agree here."""

import json
import math
import re
from datetime import date, time
from typing import Any
from unicodedata import normalize

from gluetune.errors import UsageError

_LONGEST_NUMBER = 50
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_GROUP_SPACE = re.compile(r"(?<=\d)[ '’](?=\d{3}\b)")
_ACCOUNTANTS_MINUS = re.compile(r"^\(([\d.,]+)\)$|^([\d.,]+)-$")
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
#: How files say yes and no, in lower case. A spreadsheet's column per label may have an `x` or nothing.
TRUE = frozenset({"1", "1.0", "1,0", "true", "yes", "y", "x"})
FALSE = frozenset({"0", "0.0", "0,0", "false", "no", "n", ""})
#: `isinstance` is asked about every cell, and takes a ready tuple much faster than `list | tuple | dict`.
CONTAINERS = (list, tuple, dict)


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def has_half_character(cell: Any) -> bool:
    """A Python string can hold half of a UTF-16 pair, which no tokenizer or file takes."""
    if isinstance(cell, str):
        return not cell.isascii() and bool(_SURROGATE.search(cell))
    if isinstance(cell, CONTAINERS):
        return any(map(has_half_character, cell.values() if isinstance(cell, dict) else cell))
    return False


def half_character(place: str) -> UsageError:
    return UsageError(
        "bad_text", f"{place} has half of a character (a lone surrogate). Complete or delete it."
    )


def as_text(cell: Any) -> str:
    """The cell as its author saw it. A string comes back untouched."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int):
        return str(cell)
    if is_blank(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, CONTAINERS):
        return json.dumps(cell, ensure_ascii=False, default=as_text)
    return str(cell)


def as_number(text: str) -> float | None:
    """The finite number that `text` spells, with a decimal point or a decimal comma."""
    if len(text := text.strip()) > _LONGEST_NUMBER:
        return None
    text = _GROUP_SPACE.sub("", normalize("NFKC", text).replace("−", "-"))
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text)
    if not _PLAIN.fullmatch(text):
        if not (grouped := _GROUPED.fullmatch(text)):
            return None
        text = text.replace(grouped["mark"], "")
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None
