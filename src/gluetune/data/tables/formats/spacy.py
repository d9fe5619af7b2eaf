"""spaCy's `cats`: an object that marks each category with 1 or 0, or with true or false."""

from collections.abc import Mapping
from dataclasses import replace

from gluetune.data.tables.cells import as_container
from gluetune.data.tables.formats.annotations import blank_is_unlabelled, first_filled
from gluetune.data.tables.table import Table

#: Training data is also written as pairs of a text and `{"cats": ...}`.
_IN_PAIRS = "column 2.cats"


def matches(table: Table) -> bool:
    """Return whether the rows have a `cats` object, as a column or in spaCy's training pairs."""
    return isinstance(as_container(first_filled(table, "cats")), Mapping) or table.find(_IN_PAIRS) is not None


def read(table: Table) -> Table:
    """Mark `cats` as the label column and, in training pairs, the first item as the text."""
    text, label = (None, "cats") if "cats" in table.columns else (("column 1",), _IN_PAIRS)
    return replace(table, text_columns=text, label_columns=(label,), read_labels=blank_is_unlabelled)
