"""Measuring a workbook before loading it: a file of one kilobyte can describe a sheet of many gigabytes."""

import re
import zipfile
from pathlib import Path
from typing import IO
from xml.parsers import expat

from gluetune.data.tables import limits

_FILLED_CELL = re.compile(rb'[<:]c\s[^<>]*?\br="([A-Z]{1,7})(\d{1,10})"[^<>]*(?<!/)>')
_BLOCK_BYTES = 1 << 20
_LONGEST_TAG = 1000


def check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise limits.exceeded(
                str(path),
                f"the workbook unpacks to more than {limits.WORKBOOK_BYTES // 10**6:,} MB",
                "Save the sheet as CSV.",
            )
        for member in archive.infolist():
            measure = _open_document_cells if member.filename == "content.xml" else _excel_cells
            # Reading to the end also verifies the checksum, which exposes an understated size.
            with archive.open(member) as content:
                cells = measure(content)
            if cells > limits.SHEET_CELLS:
                raise limits.exceeded(
                    str(path),
                    f"its rows and columns span more than {limits.SHEET_CELLS:,} cells",
                    "Delete any stray cell far from the table, or save the sheet as CSV.",
                )


def _excel_cells(content: IO[bytes]) -> int:
    """The area from A1 to the last filled row and column. The one that a sheet declares is often wrong."""
    rows = columns = 0
    overlap = b""
    while block := content.read(_BLOCK_BYTES):
        if cells := _FILLED_CELL.findall(overlap + block):
            rows = max(rows, *(int(row) for _, row in cells))
            columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
        overlap = block[-_LONGEST_TAG:]
    return rows * columns


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _open_document_cells(content: IO[bytes]) -> int:
    """The same area, over all sheets. Here cells have no addresses, but say how often they repeat."""
    areas = [0]
    row = column = widest = 0

    def enter(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, widest
        if tag == "table:table":
            areas.append(0)
            row = widest = 0
        elif tag == "table:table-row":
            row += int(attributes.get("table:number-rows-repeated", 1))
            column = 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            column += int(attributes.get("table:number-columns-repeated", 1))
            if "office:value-type" in attributes:
                widest = max(widest, column)
                areas[-1] = row * widest

    parser = expat.ParserCreate()
    parser.StartElementHandler = enter
    parser.ParseFile(content)
    return sum(areas)
