"""Telling which labelling tool wrote a table, whatever kind of file holds it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gluetune.data.tables.formats import chat, doccano, label_studio, prodigy, spacy
from gluetune.data.tables.table import Table


class Format(NamedTuple):
    name: str
    matches: Callable[[Table], bool]
    #: Says where the text and the labels are, adding columns if it must. It keeps every row in its place,
    #: and works on any piece of the table.
    read: Callable[[Table], Table]

    def applied(self, table: Table) -> Table:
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
    return next((each for each in _FORMATS if each.matches(table)), None)
