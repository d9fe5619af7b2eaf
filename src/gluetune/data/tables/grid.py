"""Turning the raw rows of a CSV file or a sheet into a table: finding the header, and skipping other rows."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import multimode
from typing import Any

from gluetune.data.tables import limits, names
from gluetune.data.tables.cells import as_number, as_text, is_blank
from gluetune.data.tables.table import NumberedRow, Table, column_names, in_chunks, no_rows
from gluetune.errors import UsageError
from gluetune.messages import Notice

_MOST_TITLE_ROWS = 20
_MOST_WORDS_IN_A_NAME = 3
#: A header is judged by at least this many rows, however long they are.
_LEAST_HEAD_ROWS = 3
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|average|mean)"
    r"[\s:(]*(\d.{0,20})?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+$€£(]?\d[\d\s.,:%$€£)]*([^\W\d]+\.?)?")
#: A totals row is looked for in this many rows at the end, since a footnote may follow it.
_FOOT_ROWS = 3


def read_grid(
    name: str,
    records: Iterable[NumberedRow],
    header: int | str | None,
    expected: set[str],
    notes: list[str],
    separator: str | None = None,
) -> Iterator[Table]:
    """Yield raw rows as chunks of a table, without titles, empty rows, repeated headers or a totals row.

    Args:
        name: What messages call the file.
        records: Each row's number and cells.
        header: The value of `--header`, or None to detect the header.
        expected: Column names that a header is likely to have, as `names.fold` spells them.
        notes: What was inferred about the file so far, for the log.
        separator: The separator, if the rows come from delimited text.
    """
    records = _within_column_limit(name, records)
    head: list[NumberedRow] = []
    for chunk in in_chunks(records):  # It reads no further than the chunk that it yields.
        head = head + chunk if _filled(head) else chunk
        if _filled(head) and len(head) >= _LEAST_HEAD_ROWS:
            break
    if not (filled := _filled(head)):
        raise no_rows(name)
    if header is None:
        start, has_header = _find_header(name, filled, expected)
        notes = notes + _notes(filled, start, has_header)
    else:
        start, has_header = _given_header(name, filled, header)

    first_number, first_cells = filled[start]
    titles = [as_text(cell) for cell in first_cells] if has_header else []
    width = len(titles) or max(multimode(len(cells) for _, cells in filled[start:]))
    used = min(width, max(_used_width(cells) for _, cells in filled[start:]))
    columns = column_names([*titles, *[""] * width][:used])
    body = chain((row for row in head if row[0] >= first_number + has_header), records)
    table = Table(name, columns, notes=notes, separator=separator)
    rows = _without_total(
        name, _data_rows(name, body, width, used, first_cells if has_header else None), table.notices
    )
    yield from table.with_rows(rows, only_strings=separator is not None)


def _within_column_limit(name: str, records: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Pass rows through, and refuse one that has more columns than the limit."""
    for number, cells in records:
        if len(cells) > limits.COLUMNS:
            raise limits.too_many_columns(f"{name}, row {number}")
        yield number, cells


def _filled(records: list[NumberedRow]) -> list[NumberedRow]:
    return [record for record in records if not all(map(is_blank, record[1]))]


def _used_width(cells: Sequence[Any]) -> int:
    """Return the position, from 1, of the last cell that is not blank."""
    return max((position for position, cell in enumerate(cells, 1) if not is_blank(cell)), default=0)


def _data_rows(
    name: str, records: Iterable[NumberedRow], width: int, used: int, header: Sequence[Any] | None
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the data rows, padded or cut to `used` cells, and refuse one that has more than `width`."""
    for number, cells in records:
        # With one column, an empty cell is a row whose text is empty, and still gets a prediction.
        empty = not cells or (is_blank(cells[-1]) and all(map(is_blank, cells)))
        if empty and not len(cells) == width == 1:
            continue
        if cells == header and width > 1:
            continue  # Exports repeat their header on each page.
        if len(cells) > width and _used_width(cells) > width:
            raise UsageError(
                "ragged_row",
                f"{name}, row {number} has {_used_width(cells)} cells, but the table has {width} columns. "
                "Put quote marks around text that holds the separator, or set --separator or --header.",
            )
        yield number, tuple(cells if len(cells) == used else [*cells, *[""] * used][:used])


def _without_total(
    name: str, rows: Iterable[tuple[int, tuple[Any, ...]]], notices: list[Notice]
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Pass rows through, except for a row such as `Total, 60` at the end, which gets a warning."""
    foot: deque[tuple[int, tuple[Any, ...]]] = deque()
    for row in rows:
        foot.append(row)
        if len(foot) > _FOOT_ROWS:
            yield foot.popleft()
    for number, cells in reversed(foot.copy()):
        filled = [as_text(cell).strip() for cell in cells if not is_blank(cell)]
        if len(cells) > 1 and (word := _total_word(filled)):
            foot.remove((number, cells))
            message = f"{name}: left out row {number}, which sums up the table ({word!r})."
            notices.append(Notice("total_row", message))
        elif len(filled) > 1:
            break
    yield from foot


def _total_word(filled: list[str]) -> str | None:
    """Return the word of a row such as `Total, 60`, which otherwise has only figures.

    One figure must follow the word, since `61, total` is an id and a text.
    """
    words = [cell for cell in filled if not _FIGURE.fullmatch(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0]):
        return None
    return words[0] if re.search(r"\d", "".join(filled[filled.index(words[0]) :])) else None


def _given_header(name: str, filled: list[NumberedRow], header: int | str) -> tuple[int, bool]:
    """Return the index of the table's first row according to `--header`, and whether it is a header."""
    wanted = str(header).strip().casefold()
    if wanted == "none":
        return 0, False
    for index, (number, _) in enumerate(filled):
        if str(number) == wanted:
            return index, True
    raise UsageError(
        "bad_header",
        f"{name}: --header takes `none` or the number of the row that names the columns, not {header!r}. "
        f"The first row that holds anything is {filled[0][0]}.",
    )


def _notes(filled: list[NumberedRow], start: int, has_header: bool) -> list[str]:
    """Describe where the header was found, for the log, unless it is simply the first row."""
    if has_header:
        return [f"header in row {filled[start][0]}"] if start else []
    return [f"no header, data from row {filled[start][0]}" if start else "no header"]


def _find_header(name: str, filled: list[NumberedRow], expected: set[str]) -> tuple[int, bool]:
    """Detect the index of the table's first row, below any titles, and whether that row is a header.

    Familiar column names decide first. Otherwise each cell of the first full row votes, and a tie is refused.
    """
    rows = [[as_text(cell).strip() for cell in cells] for _, cells in filled]
    counts = [sum(map(bool, row)) for row in rows]
    usual_width = max(multimode(counts))
    # A header may leave its first cell empty, above the row numbers.
    widths = [count + (not row[0] and usual_width > 2) for count, row in zip(counts, rows, strict=True)]
    first_full = next(index for index, width in enumerate(widths) if width >= usual_width)

    def expected_names(index: int) -> int:
        return sum(
            names.fold(cell) in expected and cell not in _below(rows, index, position)
            for position, cell in enumerate(rows[index])
        )

    for index in range(min(len(rows), _MOST_TITLE_ROWS)):
        if expected_names(index) >= 2:
            return index, True
    for index in range(first_full, -1, -1):
        if counts[index] + (not rows[index][0]) >= min(2, usual_width) and expected_names(index):
            return index, True

    votes = [
        _header_vote(cell, _below(rows, first_full, position))
        for position, cell in enumerate(rows[first_full])
    ]
    if sum(votes):
        return first_full, sum(votes) > 0
    if not any(votes):
        return first_full, usual_width > 1 or len(" ".join(rows[first_full]).split()) == 1
    number = filled[first_full][0]
    raise UsageError(
        "ambiguous_header",
        f"{name}, row {number} could be a header or data. Say which with --header {number} or --header none.",
    )


def _below(rows: list[list[str]], index: int, position: int) -> list[str]:
    """Return the cells of column `position` under row `index`, without blanks and repeats of that row."""
    others = (row for row in rows[index + 1 :] if row != rows[index])
    return [row[position] for row in others if position < len(row) and row[position]]


def _header_vote(cell: str, below: list[str]) -> int:
    """Score how much `cell` looks like the name of the column `below`. A negative score means data."""
    if not cell:
        return 0
    if cell in below:
        return -2
    is_number = as_number(cell) is not None
    if below and all(as_number(value) is not None for value in below):
        return -1 if is_number else 2
    if below and (is_number or len(set(below)) * 3 <= len(below)):
        return 1
    return -1 if len(cell.split()) > _MOST_WORDS_IN_A_NAME else 0
