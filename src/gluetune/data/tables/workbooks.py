"""Excel and OpenDocument workbooks."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from gluetune.data.tables import limits, names
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.table import Record, no_rows
from gluetune.errors import UsageError, unknown

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_FILLED_CELL = re.compile(rb'[<:]c\s[^<>]*?\br="([A-Z]{1,7})(\d{1,10})"[^<>]*(?<!/)>')
_BLOCK_BYTES = 1 << 20
_TITLE_ROWS = 20


def read_sheet(path: Path, sheet: str | int | None, expected: set[str]) -> tuple[Iterator[Record], list[str]]:
    """The sheet's rows, and a note of which sheet it is if there was a choice."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            chosen = _choose(path, workbook, expected) if sheet is None else _named(workbook, sheet)
            notes = [f"sheet {chosen.name!r}"] if sheet is None and len(workbook.sheet_names) > 1 else []
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UsageError(
            "bad_workbook",
            f"{path} cannot be read as a workbook ({error}). Save it again, without a password, or as CSV.",
        ) from None
    rows = chosen.to_python(skip_empty_area=False)
    return ((number, list(map(_whole, row))) for number, row in enumerate(rows, 1)), notes


def _whole(cell: Any) -> Any:
    """Workbooks store 7 as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell


def _named(workbook: "CalamineWorkbook", sheet: str | int) -> "CalamineSheet":
    wanted = str(sheet).strip().casefold()
    for name in workbook.sheet_names:
        if isinstance(sheet, str) and name.strip().casefold() == wanted:
            return workbook.get_sheet_by_name(name)
    if wanted.isdecimal() and 1 <= int(wanted) <= len(workbook.sheet_names):
        return workbook.get_sheet_by_index(int(wanted) - 1)
    raise unknown("sheet", str(sheet), workbook.sheet_names)


def _choose(path: Path, workbook: "CalamineWorkbook", expected: set[str]) -> "CalamineSheet":
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    def has_expected_header(sheet: "CalamineSheet") -> bool:
        top = sheet.to_python(nrows=_TITLE_ROWS)
        return any(sum(names.fold(as_text(cell)) in expected for cell in row) >= 2 for row in top)

    shown = [
        workbook.get_sheet_by_name(sheet.name)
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
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise limits.exceeded(
                str(path),
                f"the workbook unpacks to more than {limits.WORKBOOK_BYTES // 10**6:,} MB",
                "Save the sheet as CSV.",
            )
        for member in archive.infolist():
            # Reading to the end also verifies the checksum, which exposes an understated size.
            with archive.open(member) as content:
                rows, columns = _extent(content)
            if rows * columns > limits.SHEET_CELLS:
                raise limits.exceeded(
                    str(path),
                    f"{rows:,} rows by {columns:,} columns span more than {limits.SHEET_CELLS:,} cells",
                    "Delete any stray cell far from the table, or save the sheet as CSV.",
                )


def _extent(content: IO[bytes]) -> tuple[int, int]:
    """The last row and column with a filled cell. The extent that a sheet declares is often wrong."""
    rows = columns = 0
    overlap = b""
    while block := content.read(_BLOCK_BYTES):
        if cells := _FILLED_CELL.findall(overlap + block):
            rows = max(rows, *(int(row) for _, row in cells))
            columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
        overlap = block[-1000:]
    return rows, columns


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
