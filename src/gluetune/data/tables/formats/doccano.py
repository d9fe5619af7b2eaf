"""doccano's exports for text classification, which changed in version 1.3 and again in 1.8.

Versions 1.5 to 1.7 write only `id`, `text` and `label`, and are read as any other table is.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gluetune.data.tables.cells import as_text, is_blank
from gluetune.data.tables.formats.annotations import UNLABELLED, consensus, first_filled, map_rows, merged
from gluetune.data.tables.table import Table

_TOOL = "doccano"
#: Each version's telltale columns, then the columns of its text and of its labels.
_LAYOUTS = (
    ({"id", "Comments"}, "text", "label"),
    ({"id", "Comments"}, "text", "cats"),  # Intent detection.
    ({"id", "annotation_approver"}, "text", "label"),
    ({"id", "annotation_approver"}, "text", "labels"),
    ({"doc_id", "username"}, "text", "labels"),
)
#: These are doccano's only if they are all the columns, or the first ones.
_OLD_CSV, _WITH_DATA = ("id", "text", "label", "user"), ("id", "data", "label")
# CSV joins labels by `#`, which may also end a name such as `C#` or start one such as `#1`.
_JOINING_HASH = re.compile(r"(?<=[^\s#])#(?=[^\s#])|(?<=#)#(?=[^\s#])")


def matches(table: Table) -> bool:
    """Return whether the table has the columns of any version of doccano's export."""
    return _columns(table) is not None


def read(table: Table) -> Table:
    """Mark which columns of a doccano export hold the text and the labels."""
    if (columns := _columns(table)) is None:
        return table
    text, label = columns
    return replace(table, text_columns=(text,), label_columns=(label,), read_labels=_labels)


def _columns(table: Table) -> tuple[str, str] | None:
    """Return the names of the text and label columns if the table is a doccano export, or else None."""
    annotations = first_filled(table, "annotations")
    first = annotations[0] if isinstance(annotations, list) else None
    if "text" in table.columns and isinstance(first, Mapping) and {"label", "user"} <= first.keys():
        return "text", "annotations"
    if table.columns == _OLD_CSV:
        return "text", "label"
    if table.columns[:3] == _WITH_DATA and isinstance(first_filled(table, "data"), str):
        return "data", "label"
    present = set(table.columns)
    return next(((text, label) for marks, text, label in _LAYOUTS if {*marks, text, label} <= present), None)


def _labels(table: Table, column: str) -> list[Any]:
    """Return each row's labels, taking the annotators' majority and splitting labels joined by `#`."""
    if column == "annotations":
        return list(map(_agreed, map_rows(table, _TOOL, lambda row: list(map(_vote, row[column] or [])))))
    cells = table.cells(column)
    if {"id", "text", "user"} <= set(table.columns):  # The old CSV has a row for each label of each user.
        ids, texts, users = (list(map(as_text, table.cells(name))) for name in ("id", "text", "user"))
        documents = list(zip(ids, texts, strict=True))
        if len(set(documents)) < len(documents):
            return merged(documents, list(zip(users, cells, strict=True)), _agreed)
    written = {cell for cell in cells if isinstance(cell, str)}
    parts = {part for cell in written if _JOINING_HASH.search(cell) for part in _JOINING_HASH.split(cell)}
    # Other tables have the columns `id,data,label` too, and classes such as `FOOD#QUALITY`.
    if parts and (table.columns[:3] != _WITH_DATA or parts & written):
        cells = [_JOINING_HASH.split(cell) if isinstance(cell, str) and cell else cell for cell in cells]
    if len({as_text(cell) for cell in cells if not is_blank(cell) and cell != []}) == 1:
        return cells  # In a project with one label, its absence is the other answer.
    return [UNLABELLED if is_blank(cell) or cell == [] else cell for cell in cells]


def _vote(annotation: Mapping[str, Any]) -> tuple[str, Any]:
    """Return who annotated, and the label's number. A span is kept whole, so that it will be refused."""
    is_span = annotation.get("start_offset") is not None
    return as_text(annotation["user"]), annotation if is_span else annotation["label"]


def _agreed(votes: list[tuple[str, Any]]) -> Any:
    """Return the set of labels that most annotators chose, given `(annotator, label)` votes."""
    by_user = defaultdict(list)
    for user, label in votes:
        if not is_blank(label):
            by_user[user].append(label)
    return consensus(by_user.values())
