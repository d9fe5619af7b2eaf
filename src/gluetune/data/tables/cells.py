"""Reading one cell as text, a number, a list or an object.

File formats type their cells differently, so `3`, `3.0` and `"3"` must all give the same result here.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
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
#: Python's parser takes far more memory than its input, so longer text is not given to it.
_LONGEST_LITERAL = 100_000
_DEEPEST_NAME = 3
# NumPy's and PyTorch's `array([...])` and `tensor([...])`, and R's `c(...)`.
_CALL = re.compile(r"(?:array|tensor)\(\[(.*)\](?:,\s*dtype=[^,]*)?\)|c\((.*)\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|(-?\d+\.?\d*|True|False)""")
# NumPy prints no commas, and Python would join `'a' 'b'` into one string.
_SIMPLE_ITEMS = re.compile(rf"\s*+(?:(?>{_ITEM.pattern})(?:[,\s]++|$))*+")


def is_blank(cell: Any) -> bool:
    """Return whether a cell is None, NaN, empty or only white space."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def has_lone_surrogate(cell: Any) -> bool:
    """Return whether a cell holds a lone UTF-16 surrogate, which tokenizers and UTF-8 files reject."""
    if isinstance(cell, str):
        return not cell.isascii() and bool(_SURROGATE.search(cell))
    if isinstance(cell, CONTAINERS):
        return any(map(has_lone_surrogate, cell.values() if isinstance(cell, dict) else cell))
    return False


def lone_surrogate_error(place: str) -> UsageError:
    """Build the error for a lone surrogate in the text at `place`."""
    return UsageError(
        "bad_text", f"{place} has half of a character (a lone surrogate). Complete or delete it."
    )


def as_text(cell: Any) -> str:
    """Return a cell as the text that a spreadsheet shows, such as `3` for 3.0. Strings are unchanged."""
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
    """Parse a finite number, with a decimal point or comma and any thousands marks, or return None."""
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


def as_container(cell: Any) -> Sequence[Any] | Mapping[Any, Any] | None:
    """Return the list or object that a cell holds, parsing it if it is text, or None if it is neither."""
    if isinstance(cell, list | tuple | Mapping):
        return cell
    if not isinstance(cell, str):
        return None
    text = cell.strip()
    if call := _CALL.fullmatch(text):
        text = f"[{call[1] or call[2] or ''}]"
    if text[:1] + text[-1:] not in ("[]", "{}", "()") or as_number(text) is not None:
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _parse_printed(text) if len(text) <= _LONGEST_LITERAL else None


def _parse_printed(text: str) -> Sequence[Any] | Mapping[Any, Any] | None:
    """Parse a list or an object as Python, NumPy, Spark or PostgreSQL print it, or return None."""
    text = _NUMPY_SCALAR.sub(r"\1", text)
    inside = text[1:-1]
    if _SIMPLE_ITEMS.fullmatch(inside):
        return ["".join(groups) for groups in _ITEM.findall(inside)]
    try:
        with warnings.catch_warnings(action="ignore"):  # The parser warns of odd escapes in strings.
            literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        # Spark, Java and PostgreSQL print names without quote marks.
        bare = text[0] != "(" and not re.search(r"[\[\]{}]", inside)
        return [item.strip().strip('"') for item in inside.split(",")] if bare else None
    if isinstance(literal, set):
        return sorted(literal, key=str)
    return literal if isinstance(literal, list | tuple | dict) else None


def nested_value(cell: Any, keys: Sequence[str]) -> Any:
    """Follow `keys` into a cell, where a number picks an item of a list. Return None if one is missing."""
    for key in keys:
        container = as_container(cell)
        if isinstance(container, Mapping):
            cell = container.get(key)
        elif container and re.fullmatch(r"-?\d{1,9}", key) and -len(container) <= int(key) < len(container):
            cell = container[int(key)]
        else:
            return None
    return cell


def nested_names(name: str, cell: Any, depth: int = _DEEPEST_NAME) -> Iterator[str]:
    """Yield the dotted names of the fields in a cell of the column `name`, if the cell is an object."""
    if depth and isinstance(container := as_container(cell), Mapping):
        for key, value in container.items():
            yield from list(nested_names(f"{name}.{key}", value, depth - 1)) or [f"{name}.{key}"]
