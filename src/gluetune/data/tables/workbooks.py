"""Excel and OpenDocument workbooks."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.parsers.expat import ExpatError

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.table import NumberedRow, no_rows
from gluetune.data.tables.workbook_size import check_size
from gluetune.errors import UsageError, unknown

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_TITLE_ROWS = 20


def read_sheet(
    path: Path, sheet: str | int | None, expected: set[str]
) -> tuple[Iterator[NumberedRow], list[str]]:
    """The sheet's rows, and a note of which sheet it is if there was a choice."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            chosen = _choose(path, workbook, expected) if sheet is None else _named(workbook, sheet)
            notes = [f"sheet {chosen.name!r}"] if sheet is None and len(workbook.sheet_names) > 1 else []
    except (CalamineError, zipfile.BadZipFile, zlib.error, ExpatError, RuntimeError, ValueError) as error:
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
