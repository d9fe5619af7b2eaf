"""fastText's lines, in which each word that starts with `__label__` is a label and the rest is the text."""

import re
from collections.abc import Iterator
from itertools import islice

from gluetune.data.tables.formats.annotations import blank_is_unlabelled
from gluetune.data.tables.table import Table, in_chunks
from gluetune.data.tables.text_file import TextFile

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+)\s*")
# A label that touches a comma or a semicolon is a cell of a CSV file.
_AT_AN_END = re.compile(rf"\s*{PREFIX}[^\s,;]+(?!\S)|.*\s{PREFIX}[^\s,;]+\s*$")
#: doccano appends its annotators' remarks, which may give the label away.
_COMMENTS = re.compile(r"(?<!\S)__comment__.*")
_SAMPLE_LINES = 1000


def matches(text: TextFile, *, may_have_header: bool) -> bool:
    """Return whether a file's sample has lines in fastText's format.

    Its first lines may have no label yet. With `may_have_header`, as in a `.csv`, the first must have one.
    """
    if PREFIX not in text.sample:
        return False
    lines = [line[0] for line in islice(re.finditer(r"[^\r\n]+", text.sample), _SAMPLE_LINES)]
    labelled = [line for line in (lines[:1] if may_have_header else lines) if _AT_AN_END.match(line)]
    return any("\t" not in _split(line)[0] for line in labelled)  # Otherwise there are further columns.


def read(text: TextFile) -> Iterator[Table]:
    """Yield a fastText file as chunks of a table with the columns `text` and `label`."""
    lines = ((number, line) for number, line in enumerate(text.lines(), 1) if line.strip())
    for chunk in in_chunks(lines):
        yield Table(
            text.name,
            ("text", "label"),
            [_split(line) for _, line in chunk],
            [number for number, _ in chunk],
            ["fastText", *text.notes],
            label_columns=("label",),
            read_labels=blank_is_unlabelled,
        )


def _split(line: str) -> tuple[str, list[str] | None]:
    """Separate a line into its text and its list of labels, which is None if it has none."""
    return _COMMENTS.sub("", _LABEL.sub("", line)).strip(), _LABEL.findall(line) or None
