"""From a grid of cells to a table: passing over titles and empty rows, and finding the header."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import multimode
from typing import Any

from gluetune.data.tables import limits, names
from gluetune.data.tables.cells import as_number, as_text, is_blank
from gluetune.data.tables.table import NumberedRow, Table, column_names, in_pieces, no_rows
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
#: A sum is looked for in this many rows at the end, since a footnote may follow it.
_FOOT_ROWS = 3


def read_grid(
    name: str,
    records: Iterable[NumberedRow],
    header: int | str | None,
    expected: set[str],
    notes: list[str],
    separator: str | None = None,
) -> Iterator[Table]:
    """`expected` holds folded names that a header is likely to have."""
    records = _narrow(name, records)
    head: list[NumberedRow] = []
    for piece in in_pieces(records):  # It reads no further than the piece that it yields.
        head = head + piece if _filled(head) else piece
        if _filled(head) and len(head) >= _LEAST_HEAD_ROWS:
            break
    if not _filled(head):
        raise no_rows(name)
    filled = _filled(head)
    if header is None:
        start, titled = _find_header(name, filled, expected)
        notes = notes + _notes(filled, start, titled)
    else:
        start, titled = _given_header(name, filled, header)

    first_number, first_cells = filled[start]
    titles = [as_text(cell) for cell in first_cells] if titled else []
    width = len(titles) or max(multimode(len(cells) for _, cells in filled[start:]))
    used = min(width, max(_used_width(cells) for _, cells in filled[start:]))
    columns = column_names([*titles, *[""] * width][:used])
    body = chain((row for row in head if row[0] >= first_number + titled), records)
    notices: list[Notice] = []
    rows = _without_total(name, _rows(name, body, width, used, first_cells if titled else None), notices)
    for batch in in_pieces(rows, only_strings=separator is not None):
        cells, numbers = [row for _, row in batch], [number for number, _ in batch]
        yield Table(name, columns, cells, numbers, notes, notices=notices.copy(), separator=separator)
        notices.clear()


def _narrow(name: str, records: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    for number, cells in records:
        if len(cells) > limits.COLUMNS:
            raise limits.too_many_columns(f"{name}, row {number}")
        yield number, cells


def _filled(records: list[NumberedRow]) -> list[NumberedRow]:
    return [record for record in records if not all(map(is_blank, record[1]))]


def _used_width(cells: Sequence[Any]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if not is_blank(cell)), default=0)


def _rows(
    name: str, records: Iterable[NumberedRow], width: int, used: int, header: Sequence[Any] | None
) -> Iterator[tuple[int, tuple[Any, ...]]]:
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
    """Leave out a row that sums up the table at its foot."""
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


def _notes(filled: list[NumberedRow], start: int, titled: bool) -> list[str]:
    if titled:
        return [f"header in row {filled[start][0]}"] if start else []
    return [f"no header, data from row {filled[start][0]}" if start else "no header"]


def _find_header(name: str, filled: list[NumberedRow], expected: set[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    rows = [[as_text(cell).strip() for cell in cells] for _, cells in filled]
    counts = [sum(map(bool, row)) for row in rows]
    usual = max(multimode(counts))
    # A header may leave its first cell empty, above the row numbers.
    full = next(
        index for index, row in enumerate(rows) if counts[index] + (not row[0] and usual > 2) >= usual
    )

    def expected_names(index: int) -> int:
        return sum(
            names.fold(cell) in expected and cell not in _below(rows, index, position)
            for position, cell in enumerate(rows[index])
        )

    for index in range(min(len(rows), _MOST_TITLE_ROWS)):
        if expected_names(index) >= 2:
            return index, True
    for index in range(full, -1, -1):
        if counts[index] + (not rows[index][0]) >= min(2, usual) and expected_names(index):
            return index, True

    votes = [_header_vote(cell, _below(rows, full, position)) for position, cell in enumerate(rows[full])]
    if sum(votes):
        return full, sum(votes) > 0
    if not any(votes):
        return full, usual > 1 or len(" ".join(rows[full]).split()) == 1
    number = filled[full][0]
    raise UsageError(
        "ambiguous_header",
        f"{name}, row {number} could be a header or data. Say which with --header {number} or --header none.",
    )


def _below(rows: list[list[str]], index: int, position: int) -> list[str]:
    others = (row for row in rows[index + 1 :] if row != rows[index])
    return [row[position] for row in others if position < len(row) and row[position]]


def _header_vote(cell: str, below: list[str]) -> int:
    """Positive if `cell` stands out from the column below it, and negative if it belongs there."""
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
