"""fastText's lines, in which each word that starts with `__label__` is a label and the rest is the text."""

import re
from collections.abc import Iterator
from itertools import islice

from gluetune.data.tables.formats.annotations import blank_is_unlabelled
from gluetune.data.tables.table import Table, in_pieces
from gluetune.data.tables.text import Text

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+)\s*")
# A label that touches a comma or a semicolon is a cell of a CSV file.
_AT_AN_END = re.compile(rf"\s*{PREFIX}[^\s,;]+(?!\S)|.*\s{PREFIX}[^\s,;]+\s*$")
#: doccano appends its annotators' remarks, which may give the label away.
_COMMENTS = re.compile(r"(?<!\S)__comment__.*")
_SAMPLE_LINES = 1000


def matches(text: Text, *, may_have_header: bool) -> bool:
    """A file may start with lines that have no label yet, but in a `.csv` or `.tsv` that is a header."""
    if PREFIX not in text.sample:
        return False
    lines = [line[0] for line in islice(re.finditer(r"[^\r\n]+", text.sample), _SAMPLE_LINES)]
    labelled = [line for line in (lines[:1] if may_have_header else lines) if _AT_AN_END.match(line)]
    return any("\t" not in _split(line)[0] for line in labelled)  # Otherwise there are further columns.


def read(text: Text) -> Iterator[Table]:
    lines = ((number, line) for number, line in enumerate(text.lines(), 1) if line.strip())
    for piece in in_pieces(lines):
        yield Table(
            text.name,
            ("text", "label"),
            [_split(line) for _, line in piece],
            [number for number, _ in piece],
            ["fastText", *text.notes],
            label_columns=("label",),
            read_labels=blank_is_unlabelled,
        )


def _split(line: str) -> tuple[str, list[str] | None]:
    return _COMMENTS.sub("", _LABEL.sub("", line)).strip(), _LABEL.findall(line) or None
