"""Sizes well above real use. A file past one is refused before it can exhaust time or memory."""

from gluetune.errors import UsageError

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 20_000_000
COLUMNS = 20_000
JSON_DEPTH = 100
WORKBOOK_BYTES = 1_000_000_000
#: Rows times columns: a sheet is loaded as a full rectangle, however few of its cells are filled.
SHEET_CELLS = 30_000_000


def exceeded(place: str, what: str, remedy: str) -> UsageError:
    return UsageError("table_too_large", f"{place}: {what}, which is the limit. {remedy}")


def cell_too_long(place: str) -> UsageError:
    return exceeded(
        place,
        f"a cell has more than {CELL_CHARACTERS:,} characters",
        "Shorten it, or close its quote mark if one was left open.",
    )


def too_many_columns(place: str) -> UsageError:
    return exceeded(place, f"there are more than {COLUMNS:,} columns", "Keep only the columns that you need.")
