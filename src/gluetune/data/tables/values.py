"""What one label cell says: a name, a number, a list of them, or an object that marks names true or false."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from unicodedata import normalize

from gluetune.data.tables.cells import FALSE, TRUE, as_number, as_text
from gluetune.data.tables.containers import as_container

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}")
_SAVED_BY_NUMPY = re.compile(r"-?\d\.\d{18}e\+0\d")


class Value(NamedTuple):
    #: The whole cell, trimmed. A list or an object is spelled as JSON, unless it came as text.
    text: str
    #: The members of a list, or the names that an object marks as true.
    items: tuple[str, ...] | None = None
    #: All the names that an object marks, as true or as false.
    marked: tuple[str, ...] = ()
    #: The cell is some other object, or a list of lists or objects, and so cannot be a label.
    nested: bool = False

    @property
    def single(self) -> str | None:
        """The one name or number in the cell, whether or not a list is around it."""
        if self.items is None:
            return None if self.nested else self.text
        return self.items[0] if len(set(self.items)) == 1 else None


def read_value(text: str) -> Value:
    """Interpret a cell that `name_of` has trimmed."""
    container = as_container(text)
    if isinstance(container, Mapping) and list(container) == ["choices"]:
        # Label Studio writes this among bare names, in an export that may have lost its other columns.
        container = container["choices"] if isinstance(container["choices"], list) else container
    if container is None:
        return Value(text)
    members = container.values() if isinstance(container, Mapping) else container
    if any(isinstance(member, list | tuple | set | Mapping) for member in members):
        return Value(text, nested=True)
    if not isinstance(container, Mapping):
        return Value(text, tuple(name for item in container if (name := name_of(item))))
    marks = {name_of(name): name_of(mark).casefold() for name, mark in container.items()}
    if not set(marks.values()) <= TRUE | FALSE:
        return Value(text, nested=True)
    return Value(text, tuple(name for name, mark in marks.items() if mark in TRUE), tuple(marks))


def is_bracketed_name(value: Value) -> bool:
    """`[deleted]` is a name among names, and a list of one name, as Spark prints it, among lists."""
    inside = value.text[1:-1].strip()
    return value.items == (inside,) and as_number(inside) is None


def name_of(cell: Any) -> str:
    """Spell a cell so that names which differ in nothing visible are one name."""
    text = as_text(cell).encode(errors="replace").decode()  # An escape in a printed list may be half a pair.
    return normalize("NFC", text).replace("\xa0", " ").strip().strip("\u200b\ufeff")


def whole_number(name: str) -> str:
    """pandas writes the class 1 as `1.0` once its column has a blank, and NumPy with 18 decimals."""
    if _SAVED_BY_NUMPY.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name


def label_key(name: Any) -> str:
    """Spell a label as it is compared with one that the user typed or a model knows."""
    return whole_number(name_of(name)).casefold()
