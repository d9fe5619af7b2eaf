"""Recognising the exports of labelling tools, whatever kind of file holds them.

Each tool has a module here. fastText is recognised from a file's lines, before there is a table.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gluetune.data.tables.formats import chat, doccano, label_studio, prodigy, spacy
from gluetune.data.tables.table import Table


class Format(NamedTuple):
    """One labelling tool's export: how to recognise it, and how to find its text and labels."""

    name: str
    matches: Callable[[Table], bool]
    #: Says where the text and the labels are, adding columns if it must. It keeps every row in its place,
    #: and works on any chunk of the table.
    read: Callable[[Table], Table]

    def applied(self, table: Table) -> Table:
        """Return the table as this format reads it, with the format's name noted for the log."""
        return replace(self.read(table), notes=[self.name, *table.notes])


_FORMATS = (
    Format("Label Studio JSON", label_studio.matches_tasks, label_studio.read_tasks),
    Format("Label Studio CSV or JSON-MIN", label_studio.matches_rows, label_studio.read_rows),
    Format("spaCy cats", spacy.matches, spacy.read),
    Format("Prodigy", prodigy.matches, prodigy.read),
    Format("doccano", doccano.matches, doccano.read),
    Format("chat messages", chat.matches, chat.read),
)


def find_format(table: Table) -> Format | None:
    """Return the first known format that a table matches, or None for an ordinary table."""
    return next((candidate for candidate in _FORMATS if candidate.matches(table)), None)
