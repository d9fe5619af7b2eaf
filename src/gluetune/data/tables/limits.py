"""Limits on a table's size, well above real use, which stop a file from exhausting time or memory."""

from gluetune.errors import UsageError

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 20_000_000
COLUMNS = 20_000
JSON_DEPTH = 100
WORKBOOK_BYTES = 1_000_000_000
#: Rows times columns: a sheet is loaded as a full rectangle, however few of its cells are filled.
SHEET_CELLS = 30_000_000


def exceeded(place: str, what: str, remedy: str) -> UsageError:
    """Build the error for input at `place` that is past a limit. `what` states the limit."""
    return UsageError("table_too_large", f"{place}: {what}, which is the limit. {remedy}")


def cell_too_long(place: str) -> UsageError:
    """Build the error for a cell that is longer than the limit."""
    remedy = "Shorten it, or close its quote mark if one was left open."
    return exceeded(place, f"a cell has more than {CELL_CHARACTERS:,} characters", remedy)


def too_many_columns(place: str) -> UsageError:
    """Build the error for a row that has more columns than the limit."""
    return exceeded(place, f"there are more than {COLUMNS:,} columns", "Keep only the columns that you need.")
