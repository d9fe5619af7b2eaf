"""Lists and objects in cells, whether a file stores them as such or a program printed them into text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gluetune.data.tables.cells import as_number

#: Python's parser takes far more memory than its input, so longer text is not given to it.
_LONGEST_LITERAL = 100_000
_DEEPEST_NAME = 3
# NumPy's and PyTorch's `array([...])` and `tensor([...])`, and R's `c(...)`.
_CALL = re.compile(r"(?:array|tensor)\(\[(.*)\](?:,\s*dtype=[^,]*)?\)|c\((.*)\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|(-?\d+\.?\d*|True|False)""")
# NumPy prints no commas, and Python would join `'a' 'b'` into one string.
_SIMPLE_ITEMS = re.compile(rf"\s*+(?:(?>{_ITEM.pattern})(?:[,\s]++|$))*+")


def as_container(cell: Any) -> Sequence[Any] | Mapping[Any, Any] | None:
    """Return the list or object that a cell holds or spells, or None if it is neither."""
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
        return _printed(text) if len(text) <= _LONGEST_LITERAL else None


def _printed(text: str) -> Sequence[Any] | Mapping[Any, Any] | None:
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
