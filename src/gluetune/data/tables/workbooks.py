"""Reading a sheet of an Excel or OpenDocument workbook, after checking that it fits in memory."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from xml.parsers import expat
from xml.parsers.expat import ExpatError

from gluetune.data.tables import limits, names
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.table import NumberedRow, no_rows
from gluetune.errors import UsageError, unknown

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_TITLE_ROWS = 20
_FILLED_CELL = re.compile(rb'[<:]c\s[^<>]*?\br="([A-Z]{1,7})(\d{1,10})"[^<>]*(?<!/)>')
_BLOCK_BYTES = 1 << 20
_LONGEST_TAG = 1000


def read_sheet(
    path: Path, sheet: str | int | None, expected: set[str]
) -> tuple[Iterator[NumberedRow], list[str]]:
    """Read one sheet of a workbook.

    Args:
        sheet: The value of `--sheet`, or None to take the only sheet that has data.
        expected: Column names by which the right sheet's header may be recognised.

    Returns:
        The numbered rows, and a note for the log that names the sheet if it was chosen among several.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            chosen = (
                _choose_sheet(path, workbook, expected) if sheet is None else _named_sheet(workbook, sheet)
            )
            notes = [f"sheet {chosen.name!r}"] if sheet is None and len(workbook.sheet_names) > 1 else []
    except (CalamineError, zipfile.BadZipFile, zlib.error, ExpatError, RuntimeError, ValueError) as error:
        raise UsageError(
            "bad_workbook",
            f"{path} cannot be read as a workbook ({error}). Save it again, without a password, or as CSV.",
        ) from None
    rows = chosen.to_python(skip_empty_area=False)
    return ((number, list(map(_restore_integer, row))) for number, row in enumerate(rows, 1)), notes


def _restore_integer(cell: Any) -> Any:
    """Convert a whole float to an int, since workbooks store 7 as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell


def _named_sheet(workbook: "CalamineWorkbook", sheet: str | int) -> "CalamineSheet":
    """Return the sheet that `--sheet` gives by name, in any letter case, or by position from 1."""
    wanted = str(sheet).strip().casefold()
    for name in workbook.sheet_names:
        if isinstance(sheet, str) and name.strip().casefold() == wanted:
            return workbook.get_sheet_by_name(name, load_merged_cells=False)
    if wanted.isdecimal() and 1 <= int(wanted) <= len(workbook.sheet_names):
        return workbook.get_sheet_by_index(int(wanted) - 1, load_merged_cells=False)
    raise unknown("sheet", str(sheet), workbook.sheet_names)


def _choose_sheet(path: Path, workbook: "CalamineWorkbook", expected: set[str]) -> "CalamineSheet":
    """Return the only visible sheet with data, or with a familiar header, and refuse if there are several."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    def has_expected_header(sheet: "CalamineSheet") -> bool:
        top = sheet.to_python(nrows=_TITLE_ROWS)
        return any(sum(names.fold(as_text(cell)) in expected for cell in row) >= 2 for row in top)

    shown = [
        workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    sheets = [sheet for sheet in shown if sheet.height]
    if not sheets:
        raise no_rows(str(path))
    # One column may be notes, but it may also be the texts to predict, so only a header rules it out.
    sheets = [sheet for sheet in sheets if sheet.height > 1] or sheets
    sheets = [sheet for sheet in sheets if has_expected_header(sheet)] or sheets
    if len(sheets) > 1:
        listing = ", ".join(repr(sheet.name) for sheet in sheets)
        raise UsageError(
            "ambiguous_sheet", f"{path} has data in the sheets {listing}. Choose one with --sheet."
        )
    return sheets[0]


def _check_size(path: Path) -> None:
    """Refuse a zipped workbook that would be too large in memory, without loading it.

    A file of one kilobyte can describe a sheet of many gigabytes.
    """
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
    """Count an Excel sheet's cells from A1 to the last filled row and column, ignoring its declared size."""
    rows = columns = 0
    overlap = b""
    while block := content.read(_BLOCK_BYTES):
        if cells := _FILLED_CELL.findall(overlap + block):
            rows = max(rows, *(int(row) for _, row in cells))
            columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
        overlap = block[-_LONGEST_TAG:]
    return rows * columns


def _column_number(letters: bytes) -> int:
    """Convert a column's letters to its number: `A` is 1 and `AA` is 27."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _open_document_cells(content: IO[bytes]) -> int:
    """Count the cells up to the last filled row and column, over all sheets of an OpenDocument file.

    Its cells have no addresses, but say how often they repeat.
    """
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
