"""CSV, TSV and their kin: which separator, and whether quote marks enclose cells or are just text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gluetune.data.tables import limits, names
from gluetune.data.tables.decoding import Text
from gluetune.data.tables.table import NumberedRow
from gluetune.errors import UsageError

# In order of preference: a tab or a semicolon in every row is less of an accident than a comma.
_SEPARATORS = ("\t", ";", ",", "|")
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
#: The separator of a file with a single column: a control character that text does not hold.
ONE_COLUMN = "\x1f"
_SAMPLE_ROWS = 200
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\r\n])"((?:[^"]++|"")*+)"(?![^\t\r\n])')


def parse_separator(option: str) -> str:
    separator = _SPELLED.get(option.casefold(), option)
    if len(separator) != 1 or separator in '"\r\n':
        raise UsageError("bad_separator", f"--separator takes one character or `tab`, not {option!r}.")
    return separator


def sample_rows(text: Text, separator: str) -> list[list[str]]:
    """The first rows that hold anything, read leniently."""
    sample = io.StringIO(text.sample, newline="")
    csv.field_size_limit(max(len(text.sample), limits.CELL_CHARACTERS))
    rows = csv.reader(sample, delimiter=separator, quoting=_quoting(text, separator), skipinitialspace=True)
    return list(islice((row for row in rows if any(row)), _SAMPLE_ROWS))


def find_separator(text: Text) -> str:
    """The separator that splits the most rows, and most evenly."""
    samples = {separator: sample_rows(text, separator) for separator in _SEPARATORS}

    def fit(separator: str) -> int:
        widths = Counter(len(row) for row in samples[separator] if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    best = max(_SEPARATORS, key=fit)
    rows = samples[best]
    if any(len(row) > 1 and names.KNOWN & set(map(names.fold, row)) for row in rows[:1]):
        return best
    lone_title = bool(rows) and len(rows[0]) == 1 and names.fold(rows[0][0]) in names.TEXT
    return ONE_COLUMN if lone_title or fit(best) <= len(rows) else best


def read_records(text: Text, separator: str) -> Iterator[NumberedRow]:
    csv.field_size_limit(limits.CELL_CHARACTERS)
    rows = csv.reader(
        text.lines(),
        delimiter=separator,
        quoting=_quoting(text, separator),
        skipinitialspace=_space_follows(text, separator),
        strict=True,  # Otherwise a stray quote mark swallows the rows after it.
    )
    number = 0
    try:
        for number, cells in enumerate(rows, 1):
            yield number, cells
    except csv.Error as error:
        place = f"{text.name}, row {number + 1}"
        if "field limit" in str(error):
            raise limits.cell_too_long(place) from None
        raise UsageError(
            "bad_quotes",
            f"{place}: a quote mark opens a cell but does not close it. Enclose the whole cell in quote "
            'marks and double those inside it ("say ""hi"""), or name the right --separator.',
        ) from None


def _space_follows(text: Text, separator: str) -> bool:
    """In a file typed as `text, label`, the space belongs to the separator."""
    first_line = text.sample.lstrip().partition("\n")[0]
    return '"' not in first_line and 0 < first_line.count(separator) == first_line.count(f"{separator} ")


def _quoting(text: Text, separator: str) -> Any:
    bare = separator in ("\t", ONE_COLUMN) and not _encloses_cells(text)
    return csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL


def _encloses_cells(text: Text) -> bool:
    """Spreadsheets and pandas quote TSV as they do CSV. Most other programs leave quote marks bare."""
    sample = text.sample
    if not text.sample_is_all and sample.count('"') % 2:
        sample += '"'  # The sample may end inside a cell.
    cells = _QUOTED_TSV_CELL.findall(sample)
    if not cells or '"' in _QUOTED_TSV_CELL.sub("", sample):
        return False
    lines = [line for line in sample.split("\n") if line.strip("\r")]
    tabs = {line.count("\t") for line in lines}
    if len(tabs) == 1 and any("\n" in cell and "\t" in cell for cell in cells):
        return False  # Every line is a whole row: one row's mark has only met another's.
    return len(cells) >= len(lines) - 1 or any(re.search(r'^$|[",\t\r\n]', cell) for cell in cells)
