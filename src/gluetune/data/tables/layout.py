"""Which column is what: from the options, else from what is already known, else by a guess."""

import re
from collections.abc import Mapping, Sequence

from gluetune.data.tables import names
from gluetune.data.tables.guessing import guess_label, guess_text, listing
from gluetune.data.tables.options import Column, TableOptions, listed
from gluetune.data.tables.profiles import Profile, profile_columns
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError

#: The columns of each text field, and of `label`, `id` and `group`, as in `Task.columns`.
Columns = Mapping[str, tuple[str, ...]]

_POSITIONAL = re.compile(r"column \d+")


def find_inputs(
    table: Table, options: TableOptions, fields: Sequence[str] | None = None, known: Columns | None = None
) -> dict[str, tuple[str, ...]]:
    """The columns of each text field, and of `id` and `group` if there are any.

    `fields` are those that a model expects; with None, the table decides between one text and a pair.
    """
    known = known or {}
    extras = {
        role: found
        for role, option in (("id", options.get("id")), ("group", options.get("group")))
        if (found := _resolved(table, option) or _recalled(table, known.get(role, ())))
    }
    if "id" not in extras and (named_id := table.find("id")):
        extras["id"] = (named_id,)
    return _text_columns(table, options, fields, known) | extras


def _resolved(table: Table, option: Column | Sequence[Column] | None) -> tuple[str, ...]:
    return tuple(map(table.resolve, listed(option)))


def _recalled(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    found = tuple(filter(None, map(table.find, columns)))
    return found if len(found) == len(columns) else ()


def _text_columns(
    table: Table, options: TableOptions, fields: Sequence[str] | None, known: Columns
) -> dict[str, tuple[str, ...]]:
    chosen = [_resolved(table, options.get("text")), _resolved(table, options.get("text_pair"))]
    if fields is None:
        if not any(chosen) and (pair := _named_pair(table)):
            chosen = pair
        fields = ("text", "text_pair") if chosen[1] else ("text",)
    elif chosen[1] and len(fields) == 1:
        raise UsageError("unexpected_pair", "The model reads one text per row, so leave out --text-pair.")

    columns = {field: _recalled_text(table, known.get(field, (field,))) for field in fields}
    columns |= {field: found for field, found in zip(fields, chosen, strict=False) if found}
    if all(columns.values()):
        return columns
    reserved = [*_label_option(table, options, required=False), *_recalled(table, known.get("label", ()))]
    reserved += [*_resolved(table, options.get("id")), *_resolved(table, options.get("group")), *chosen[1]]
    profiles = profile_columns(table, reserved)
    if len(fields) == 1 or (len(fields) == 2 and chosen[1]):
        return columns | {fields[0]: (guess_text(table, profiles),)}
    pair = _named_pair(table) or _unnamed_texts(profiles)
    if len(fields) == len(pair) == 2 and not chosen[0]:
        return dict(zip(fields, pair, strict=True))
    raise UsageError(
        "missing_text",
        f"The model reads {' and '.join(fields)}, but {table.name} has the columns "
        f"{listing(table.columns)}. Name them with --text and --text-pair.",
    )


def _recalled_text(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    """A position says less than a name: in another file without a header, it may hold the ids."""
    found = _recalled(table, columns)
    if any(map(_POSITIONAL.fullmatch, found)):
        wordy = {profile.name for profile in profile_columns(table) if profile.wordy}
        return found if wordy.issuperset(found) else ()
    return found


def _named_pair(table: Table) -> list[tuple[str, ...]]:
    pair = next(filter(None, (_recalled(table, pair) for pair in names.PAIRS)), ())
    return [(column,) for column in pair]


def _unnamed_texts(profiles: list[Profile]) -> list[tuple[str, ...]]:
    unnamed = [each for each in profiles if _POSITIONAL.fullmatch(each.name)]
    return [(each.name,) for each in unnamed if each.wordy or len(unnamed) == 2]


def _label_option(table: Table, options: TableOptions, *, required: bool) -> tuple[str, ...]:
    option = listed(options.get("label"))
    if len(option) == 1 and isinstance(option[0], str) and table.find(option[0]) is None:
        option = tuple(option[0].split(","))
    try:
        return _resolved(table, option)
    except UsageError:
        if required:
            raise
        return ()


def recall_label(table: Table, options: TableOptions, known: Columns) -> tuple[str, ...]:
    """The label's columns in a further split, which may have none. Nothing is guessed from contents."""
    found = _label_option(table, options, required=False) or _recalled_label(table, known.get("label", ()))
    annotated = table.label_columns if len(table.label_columns or ()) == 1 else None
    return found or annotated or _recalled(table, ["label"])


def find_label(table: Table, options: TableOptions, inputs: Columns, known: Columns) -> tuple[str, ...]:
    """One column, or one column of 0 and 1 for each label."""
    taken = [column for role, columns in inputs.items() if role != "id" for column in columns]
    if chosen := _label_option(table, options, required=True):
        if both := [column for column in chosen if column in taken and column not in inputs.get("group", ())]:
            raise UsageError(
                "label_is_text",
                f"{table.name}: {both[0]!r} is both text and label. Change --text or --label.",
            )
        return chosen
    recalled = _recalled_label(table, known.get("label", ()))
    if recalled and not set(recalled) & set(taken):
        return recalled
    return guess_label(table, [*taken, *inputs.get("id", ())])


def _recalled_label(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    """In a tool's export, a column of the same name may hold the labels from before the annotation."""
    found = _recalled(table, columns)
    chosen_by_name = found == tuple(columns) != ("label",)
    return found if chosen_by_name or set(found) <= set(table.label_columns or found) else ()
