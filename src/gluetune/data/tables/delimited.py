"""Parsing CSV, TSV and other delimited text, detecting the separator and whether cells are quoted."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gluetune.data.tables import limits, names
from gluetune.data.tables.table import NumberedRow, in_chunks
from gluetune.data.tables.text_file import TextFile
from gluetune.errors import UsageError
from gluetune.messages import Notice

# In order of preference: a tab or a semicolon in every row is less of an accident than a comma.
_SEPARATORS = ("\t", ";", ",", "|")
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
#: The separator of a file with a single column: a control character that text does not hold.
ONE_COLUMN = "\x1f"
_SAMPLE_ROWS = 200
#: Programs that write these separators always quote as CSV does.
_ALWAYS_QUOTED = ",;|"


def parse_separator(option: str) -> str:
    """Return the character that `--separator` gives, either itself or by a name such as `tab`."""
    separator = _NAMED_SEPARATORS.get(option.casefold(), option)
    if len(separator) != 1 or separator in '"\r\n':
        raise UsageError("bad_separator", f"--separator takes one character or `tab`, not {option!r}.")
    return separator


def sample_rows(text: TextFile, separator: str) -> list[list[str]]:
    """Parse the file's first 200 rows that are not empty, ignoring any quoting errors."""
    sample = io.StringIO(text.sample, newline="")
    csv.field_size_limit(max(len(text.sample), limits.CELL_CHARACTERS))
    rows = csv.reader(sample, delimiter=separator, quoting=_quoting(text, separator), skipinitialspace=True)
    return list(islice((row for row in rows if any(row)), _SAMPLE_ROWS))


def find_separator(text: TextFile) -> str:
    """Return the separator that splits the most rows, and most evenly, or `ONE_COLUMN` if none does."""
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


def splits_every_row(text: TextFile, separator: str) -> bool:
    """Return whether `separator` gives every sampled row at least two cells."""
    return all(len(row) > 1 for row in sample_rows(text, separator))


def read_records(text: TextFile, separator: str) -> Iterator[NumberedRow]:
    """Yield each row's number and cells, and add a notice to `text` if quote marks seem to swallow rows."""
    first_lines: dict[int, int] = {}
    warned = False
    for chunk in in_chunks(_parse(text, separator, first_lines), only_strings=True):
        if first_lines and not warned and (stray := _stray_quote(chunk, separator, first_lines)):
            line, count = stray
            message = (
                f"{text.name}: a quote mark on line {line} opens a cell that runs over {count:,} lines, "
                "which look like rows of their own. If they are, delete the quote mark, here and "
                "wherever else one was left open."
            )
            text.notices.append(Notice("stray_quote", message))
            warned = True
        first_lines.clear()
        yield from chunk


def _stray_quote(
    chunk: list[NumberedRow], separator: str, first_lines: dict[int, int]
) -> tuple[int, int] | None:
    """Find a multi-line cell that is probably several rows, swallowed by an unclosed quote mark.

    The sign is that most of its lines have a value that other rows have in the same column.

    Returns:
        The line on which the cell starts and its number of lines, or None if there is no such cell.
    """
    seen = {(column, cell) for _, cells in chunk for column, cell in enumerate(cells) if cell}

    for number, cells in (record for record in chunk if record[0] in first_lines):
        position = next(at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell)
        lines = [line.split(separator) for line in re.split(r"[\r\n]", cells[position]) if line]
        # Were the lines rows, all but the first would start with the earlier columns, and all but the last
        # would end with the later ones.
        starts = [[*enumerate(parts[:-1][:position])] for parts in lines[1:]]
        later_columns = range(len(cells) - 1, position, -1)
        ends = [[*zip(later_columns, parts[:0:-1], strict=False)] for parts in lines[:-1]]
        for side in (starts, ends):
            if 2 * sum(not seen.isdisjoint(values) for values in side) > len(side):
                return first_lines[number], len(lines)
    return None


def _parse(text: TextFile, separator: str, first_lines: dict[int, int]) -> Iterator[NumberedRow]:
    """Yield the rows, and note in `first_lines` the line on which each row of several lines starts."""
    csv.field_size_limit(limits.CELL_CHARACTERS)
    rows = csv.reader(
        text.lines(),
        delimiter=separator,
        quoting=_quoting(text, separator),
        skipinitialspace=_space_follows(text, separator),
        strict=True,  # Otherwise a stray quote mark swallows the rows after it.
    )
    number = line = 0
    try:
        for number, cells in enumerate(rows, 1):
            if rows.line_num > line + 1:
                first_lines[number] = line + 1
            line = rows.line_num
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


def _space_follows(text: TextFile, separator: str) -> bool:
    """Return whether the file is typed as `text, label`, with a space after every separator."""
    first_line = text.sample.lstrip().partition("\n")[0]
    return '"' not in first_line and 0 < first_line.count(separator) == first_line.count(f"{separator} ")


def _quoting(text: TextFile, separator: str) -> Any:
    """Return the `csv` module's quoting mode: whether quote marks enclose cells or are ordinary text."""
    bare = separator not in _ALWAYS_QUOTED and not _encloses_cells(text, separator.replace(ONE_COLUMN, "\t"))
    return csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL


def _encloses_cells(text: TextFile, separator: str) -> bool:
    """Return whether the sample's quote marks enclose cells as in CSV, instead of being part of the text.

    Spreadsheets and pandas quote TSV as they do CSV. Most other programs leave quote marks bare.
    """
    sample = text.sample
    if not text.sample_is_all and sample.count('"') % 2:
        sample += '"'  # The sample may end inside a cell.
    edge = rf"[^{re.escape(separator)}\r\n]"
    quoted_cell = re.compile(rf'(?<!{edge})"((?:[^"]++|"")*+)"(?!{edge})')
    cells = quoted_cell.findall(sample)
    if not cells or '"' in quoted_cell.sub("", sample):
        return False
    lines = [line for line in sample.split("\n") if line.strip("\r")]
    widths = {line.count(separator) for line in lines}
    if len(widths) == 1 and any("\n" in cell and separator in cell for cell in cells):
        return False  # Every line is a whole row, so two rows' stray quote marks merely paired up.
    needs_quotes = re.compile(rf'^$|[",{re.escape(separator)}\r\n]')
    return len(cells) >= len(lines) - 1 or any(map(needs_quotes.search, cells))
