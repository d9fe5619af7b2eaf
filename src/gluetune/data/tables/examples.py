"""From a table's rows to examples. A row that is left out is always reported."""

from collections.abc import Iterator, Sequence
from itertools import repeat

from gluetune.data.tables.cells import as_text
from gluetune.data.tables.layout import Columns
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import Example, Label

_ROWS_SHOWN = 10


def usable_ids(table: Table, columns: Columns, *, insist: bool) -> bool:
    """Whether the id column names each row once. If it does not and the user chose it, refuse."""
    if "id" not in columns:
        return False
    seen = {""}
    for index, value in enumerate(_trimmed(table, columns["id"][0])):
        if value in seen:
            if not insist:
                return False
            raise UsageError(
                "bad_id",
                f"{table.place(index)}: the id {f'{value!r} was already used' if value else 'is blank'}. "
                "Give each row its own, or leave out --id to number the rows.",
            )
        seen.add(value)
    return True


def make_examples(
    table: Table,
    columns: Columns,
    fields: Sequence[str],
    labels: Sequence[Label | None] | None = None,
    *,
    keep: Sequence[str] = (),
    start: int = 0,
) -> Iterator[Example]:
    """One example for each row. Without an id column, rows are numbered from `start`."""
    ids = _trimmed(table, columns["id"][0]) if "id" in columns else map(str, range(start, start + len(table)))
    groups = _trimmed(table, columns["group"][0]) if "group" in columns else repeat("")
    texts = zip(*(_joined(table, columns[field]) for field in fields), strict=True)
    tags = zip(*(_trimmed(table, column) for column in keep), strict=True) if keep else repeat(())
    for key, text, label, group, tag in zip(ids, texts, labels or repeat(None), groups, tags, strict=False):
        yield Example(
            key,
            dict(zip(fields, text, strict=True)),
            label,
            group or None,
            tags=dict(zip(keep, tag, strict=True)) if keep else None,
        )


def _trimmed(table: Table, column: str) -> Iterator[str]:
    return (as_text(cell).strip() for cell in table.cells(column))


def _joined(table: Table, columns: Sequence[str]) -> Iterator[str]:
    parts = [map(as_text, table.cells(column)) for column in columns]
    return parts[0] if len(parts) == 1 else (" ".join(filter(None, row)) for row in zip(*parts, strict=True))


def drop_incomplete(table: Table, examples: Sequence[Example]) -> tuple[list[Example], list[Notice]]:
    """The labelled rows that have text, and a notice of the others."""
    kept, no_text, no_label = [], [], []
    for number, example in zip(table.row_numbers, examples, strict=True):
        if not any(text.strip() for text in example.fields.values()):
            no_text.append(number)
        elif example.label is None:
            no_label.append(number)
        else:
            kept.append(example)
    if not kept:
        raise UsageError(
            "empty_table", f"{table.name} has no row with both text and a label. Check --text and --label."
        )
    notices = [
        Notice(f"blank_{what}", f"{table.name}: left out {count_rows(numbers, f'with no {what}')}.")
        for what, numbers in (("text", no_text), ("label", no_label))
        if numbers
    ]
    return kept, notices


def count_rows(numbers: Sequence[int], which: str) -> str:
    """`2 rows with no text (rows 4, 9)`."""
    rows = "row" if len(numbers) == 1 else "rows"
    return f"{len(numbers):,} {rows} {which} ({rows} {first_few(numbers, _ROWS_SHOWN)})"
