"""Converting a table's rows into examples, and reporting every row that is left out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat

from gluetune.data.tables.column_roles import Columns
from gluetune.data.tables.label_cells import BLANK, LabelCells
from gluetune.data.tables.missing import skip_option
from gluetune.data.tables.table import NoLabel, Table
from gluetune.data.tables.values import LabelValue
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import VISIBLE_CHARACTER, Example, Label

_NO_TEXT = NoLabel("with no text")
_EMPTY_LIST = LabelValue("[]", ())
_ROWS_SHOWN = 10


def usable_ids(table: Table, columns: Columns, *, insist: bool) -> bool:
    """Return whether there is an id column with a distinct value in every row.

    With `insist`, which means that the user chose the column, a blank or repeated id is refused.
    """
    if "id" not in columns:
        return False
    ids = list(_trimmed(table, columns["id"][0]))
    if not insist:
        return len({"", *ids}) > len(ids)
    seen = {""}
    for index, value in enumerate(ids):
        if value in seen:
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
    labels: Sequence[Label | NoLabel] | None = None,
    *,
    keep: Sequence[str] = (),
    start: int = 0,
) -> Iterator[Example]:
    """Yield one example for each row of a table.

    Args:
        columns: The table's columns for each text field, and for `id` and `group`.
        fields: The task's text fields.
        labels: Each row's label, if the table has labels.
        keep: Further columns to copy into `Example.tags`.
        start: The number of the first row, which serves as its id if there is no id column.
    """
    ids = _trimmed(table, columns["id"][0]) if "id" in columns else map(str, range(start, start + len(table)))
    groups = _trimmed(table, columns["group"][0]) if "group" in columns else repeat("")
    texts = zip(*(zip(repeat(field), _joined(table, columns[field])) for field in fields), strict=True)
    tag_columns = [_trimmed(table, table.resolve(column)) for column in keep]
    tags = zip(*tag_columns, strict=True) if keep else repeat(())
    lengths = _cell_lengths(table, [columns[field] for field in fields])
    rows = zip(ids, texts, labels or repeat(None), groups, tags, lengths, strict=False)
    for key, text, label, group, tag, cell_lengths in rows:
        yield Example(
            key,
            dict(text),
            None if isinstance(label, NoLabel) else label,
            group or None,
            tags=dict(zip(keep, tag, strict=True)) if keep else None,
            cell_lengths=cell_lengths,
        )


def _trimmed(table: Table, column: str) -> Iterator[str]:
    return map(str.strip, table.texts(column))


def _joined(table: Table, columns: Sequence[str]) -> Iterator[str]:
    """Return each row's text, joining the cells of several columns with a space."""
    parts = [iter(table.texts(column)) for column in columns]
    return parts[0] if len(parts) == 1 else (" ".join(filter(None, row)) for row in zip(*parts, strict=True))


def _cell_lengths(table: Table, columns_by_field: Sequence[Sequence[str]]) -> Iterator[tuple[int, ...]]:
    """Return each row's `Example.cell_lengths`."""
    if all(len(columns) == 1 for columns in columns_by_field):
        return repeat(())
    rows = zip(*map(table.texts, chain.from_iterable(columns_by_field)), strict=True)
    return (tuple(map(len, filter(None, cells))) for cells in rows)


def has_text(table: Table, columns: Sequence[str]) -> list[bool]:
    """Return for each row whether any of `columns` has a visible character."""
    visible = (map(VISIBLE_CHARACTER.search, table.texts(column)) for column in columns)
    return list(map(any, zip(*visible, strict=True)))


def drop_incomplete(
    cells: LabelCells, examples: Iterable[Example], labels: Sequence[Label | NoLabel]
) -> tuple[list[Example], frozenset[str], list[Notice]]:
    """Return the examples that have text and a label, the ids of the others, and notices that count them."""
    table = cells.table
    kept, skipped, blank = [], set(), []
    left_out: dict[NoLabel, list[int]] = defaultdict(list, {_NO_TEXT: []})
    for index, (example, label) in enumerate(zip(examples, labels, strict=True)):
        reason = label if not cells.has_text or cells.has_text[index] else _NO_TEXT
        if isinstance(reason, NoLabel):
            left_out[reason].append(table.row_numbers[index])
            skipped.add(example.id)
        else:
            kept.append(example)
            if label == () and cells.values[index] in (BLANK, _EMPTY_LIST):
                blank.append(table.row_numbers[index])
    if not kept:
        raise UsageError(
            "empty_table", f"{table.name} has no row with both text and a label. Check --text and --label."
        )
    notices = []
    for reason, numbers in left_out.items():
        if numbers:
            code = "blank_text" if reason is _NO_TEXT else "blank_label"
            notices.append(Notice(code, f"{table.name}: left out {_describe_rows(numbers, reason.reason)}."))
    if blank:
        mark = "" if BLANK in cells.values else _EMPTY_LIST.text
        message = (
            f"{table.name}: kept {_describe_rows(blank, BLANK.reason)}, as having none of the labels. "
            f"If they are not labelled yet, leave them out with {skip_option(mark)}."
        )
        notices.append(Notice("blank_label", message))
    return kept, frozenset(skipped), notices


def _describe_rows(numbers: Sequence[int], which: str) -> str:
    """Describe some rows for a message, as in `2 rows with no text (rows 4, 9)`."""
    rows = "row" if len(numbers) == 1 else "rows"
    return f"{len(numbers):,} {rows} {which} ({rows} {first_few(numbers, _ROWS_SHOWN)})"
