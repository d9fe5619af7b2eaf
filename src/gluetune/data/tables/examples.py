"""From a table's rows to examples. A row that is left out is always reported."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from gluetune.data.tables.label_cells import BLANK, LabelCells
from gluetune.data.tables.layout import Columns
from gluetune.data.tables.missing import skip_option
from gluetune.data.tables.table import NoLabel, Table
from gluetune.data.tables.values import Value
from gluetune.errors import UsageError
from gluetune.messages import Notice, first_few
from gluetune.tasks.task import VISIBLE_CHARACTER, Example, Label

_NO_TEXT = NoLabel("with no text")
_EMPTY_LIST = Value("[]", ())
_ROWS_SHOWN = 10


def usable_ids(table: Table, columns: Columns, *, insist: bool) -> bool:
    """Whether the id column names each row once. If it does not and the user chose it, refuse."""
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
    """One example for each row. Without an id column, rows are numbered from `start`."""
    ids = _trimmed(table, columns["id"][0]) if "id" in columns else map(str, range(start, start + len(table)))
    groups = _trimmed(table, columns["group"][0]) if "group" in columns else repeat("")
    texts = zip(*(zip(repeat(field), _joined(table, columns[field])) for field in fields), strict=True)
    tags = (
        zip(*(_trimmed(table, table.resolve(column)) for column in keep), strict=True) if keep else repeat(())
    )
    for key, text, label, group, tag in zip(ids, texts, labels or repeat(None), groups, tags, strict=False):
        yield Example(
            key,
            dict(text),
            None if isinstance(label, NoLabel) else label,
            group or None,
            tags=dict(zip(keep, tag, strict=True)) if keep else None,
        )


def _trimmed(table: Table, column: str) -> Iterator[str]:
    return map(str.strip, table.texts(column))


def _joined(table: Table, columns: Sequence[str]) -> Iterator[str]:
    parts = [iter(table.texts(column)) for column in columns]
    return parts[0] if len(parts) == 1 else (" ".join(filter(None, row)) for row in zip(*parts, strict=True))


def has_text(table: Table, columns: Sequence[str]) -> list[bool]:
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
    notices = [
        Notice(
            "blank_text" if why is _NO_TEXT else "blank_label",
            f"{table.name}: left out {count_rows(numbers, why.reason)}.",
        )
        for why, numbers in left_out.items()
        if numbers
    ]
    if blank:
        mark = "" if BLANK in cells.values else _EMPTY_LIST.text
        message = (
            f"{table.name}: kept {count_rows(blank, BLANK.reason)}, as having none of the labels. "
            f"If they are not labelled yet, leave them out with {skip_option(mark)}."
        )
        notices.append(Notice("blank_label", message))
    return kept, frozenset(skipped), notices


def count_rows(numbers: Sequence[int], which: str) -> str:
    """`2 rows with no text (rows 4, 9)`."""
    rows = "row" if len(numbers) == 1 else "rows"
    return f"{len(numbers):,} {rows} {which} ({rows} {first_few(numbers, _ROWS_SHOWN)})"
