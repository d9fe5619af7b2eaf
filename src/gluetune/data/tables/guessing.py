"""Guessing the text's column and the label's, on strong evidence only.

A column that is constant, mostly empty or made of codes is never chosen for its contents. It can still
be a rival to another, and then the refusal lists both.
"""

import re
import shlex
from collections.abc import Collection, Iterable

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.containers import nested_names
from gluetune.data.tables.profiles import Profile, profile_columns
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError
from gluetune.messages import first_few

#: In a table this short the labels need not repeat, and this many codes may still be classes (`P1`, `P2`).
_FEW = 20
#: A column that is filled in a smaller share of the rows holds remarks, and is no rival to full sentences.
_LEAST_TEXT_SHARE = 0.1
_ITEMS_SHOWN = 3
#: Label Studio exports the address of an uploaded file, and not its contents.
_TEXT_FILE = re.compile(r"\S*/\S+\.txt")


def guess_text(table: Table, profiles: list[Profile]) -> str:
    """Choose among `profiles`, which describe the columns that have no other role."""
    if len(table.columns) == len(profiles) == 1:
        return profiles[0].name
    if table.text_columns is not None:
        profiles = [each for each in profiles if each.name in table.text_columns]
        # The only field is the text, unless it is an image's address or could be an annotation.
        alone = len(profiles) == 1 and profiles[0].name not in (table.label_columns or ())
        if alone and not (profiles[0].bookkeeping or profiles[0].codes):
            return profiles[0].name
    wordy = [each for each in profiles if each.wordy and each.folded not in names.LABEL]
    words = [each for each in wordy if not each.codes and not each.constant]
    filled = [each for each in words if each.mostly_filled]
    varied = [each for each in filled if not each.repeats] or [each for each in filled if each.has_phrases]
    candidates = (
        [each for each in profiles if each.folded == "text"]
        or [each for each in varied or wordy if each.folded in names.TEXT]
        or _prose(varied, words)
    )
    if len(candidates) == 1:
        return candidates[0].name
    shown = [*(each.name for each in candidates or profiles), *_nested(table, profiles)] or table.columns
    cause = (
        f"cannot tell which of {listing(shown)} is the text"
        if len(shown) > 1
        else f"only {listing(shown)} could be the text, and it does not look like prose"
    )
    raise UsageError(
        "ambiguous_text",
        f"{table.name}: {cause}. Name it with --text; repeat --text to join columns, or add --text-pair "
        "for a second text.",
    )


def check_text(table: Table, column: str) -> None:
    """Refuse to learn from a column that was chosen for its name, if the texts are evidently elsewhere."""
    cells = list(filter(str.strip, table.texts(column)))
    if len(cells) < 2:
        return
    if all(map(_TEXT_FILE.fullmatch, cells)):
        raise UsageError(
            "ambiguous_text",
            f"{table.name}: {column!r} names files, such as {cells[0][:60]!r}. Put their texts in the table. "
            f"To learn from the names themselves, give --text {shlex.quote(column)}.",
        )
    if all(cell == cells[0] for cell in cells):
        fields = _nested(table, profile_columns(table))
        opened = table.with_columns({name: table.cells(name) for name in fields if name not in table.columns})
        prose = [each for each in profile_columns(opened) if each.wordy and each.has_phrases]
        if varied := [each.name for each in prose if not each.repeats]:
            raise UsageError(
                "ambiguous_text",
                f"{table.name}: {column!r} is {cells[0][:60]!r} in every row. Name the text with "
                f"--text, such as {listing(varied)}.",
            )


def _prose(varied: list[Profile], words: list[Profile]) -> list[Profile]:
    """Return the `varied` columns that could be the text, and any of `words` that rival them."""
    longest = max((each.length for each in varied), default=0)
    # Beside sentences, a column of single words holds names.
    chosen = [each for each in varied if 2 * each.length > longest or each.has_phrases]
    only_names = not any(each.has_phrases for each in chosen)
    longer = [each for each in words if each not in chosen and each.length > longest]
    if not only_names:
        longer = [each for each in longer if len(each.values) >= _LEAST_TEXT_SHARE * each.rows]
    rivals = [each for each in longer if not each.repeats or (only_names and each.has_phrases)]
    return chosen and chosen + rivals


def guess_label(table: Table, taken: Collection[str]) -> tuple[str, ...]:
    """Return one column, or one column of 0 and 1 for each label."""
    profiles = profile_columns(table, taken)
    usable = [each for each in profiles if each.values and not each.bookkeeping]
    if table.label_columns is not None:
        return (
            _among_annotations(table, [name for name in table.label_columns if name not in taken], usable),
        )
    certain = [each for each in profiles if each.folded in ("label", "labels")] or [
        each for each in profiles if each.name in table.declared_classes
    ]
    if certain:
        return (_only(table, certain),)

    named = [each for each in profiles if each.folded in names.LABEL and each.values]
    repeating = [each for each in usable if each.repeats and not each.constant]
    if any(each.mostly_filled and not each.constant for each in named):
        return (_only(table, named),)
    if named:  # Partly labelled rows look like this, but so does an optional `Tags` column.
        return (_only(table, [each for each in profiles if each in named or each in repeating]),)
    flags = [each.name for each in usable if each.flags and not each.always_true]
    some_vary = any(each.flags and not each.uniform for each in usable)
    if len(flags) > 1 and some_vary and all(each.flags for each in repeating if each.mostly_filled):
        return tuple(flags)
    short = [each for each in usable if each.repeats or each.holds_lists or not each.has_phrases]
    if not (candidates := repeating or short):
        raise _no_label(table)
    chosen = _only(table, candidates)
    if doubt := _doubt(candidates[0]):
        raise UsageError(
            "missing_label",
            f"{table.name}: only {chosen!r} could hold the labels, but {doubt}. If it does, name it with "
            "--label. For rows without labels, use `gluetune predict`.",
        )
    return (chosen,)


def _among_annotations(table: Table, columns: list[str], usable: list[Profile]) -> str:
    if len(columns) == 1:
        return columns[0]
    offered = [each for each in usable if each.name in columns and not each.constant]
    candidates = [each for each in offered if each.repeats or each.holds_lists or not each.has_phrases]
    if not candidates:
        raise UsageError(
            "missing_label",
            f"{table.name} has no annotation that labels a whole text, and gluetune does not learn spans. "
            f"If the labels are among {listing(table.text_columns or table.columns)}, name the column with "
            "--label. For rows without labels, use `gluetune predict`.",
        )
    return _only(table, candidates)


def _doubt(column: Profile) -> str | None:
    """Say why a column that nothing rivals is still too weak a guess at the label."""
    if column.constant:
        return "it has one value in every row"
    if not column.mostly_filled:
        return "it is mostly empty"
    if column.codes and column.distinct > _FEW:
        return f"it holds codes such as {column.values[0][:40]!r}"
    if not (column.repeats or column.numeric or column.holds_lists or column.rows <= _FEW):
        return "its values hardly repeat"
    return None


def _only(table: Table, candidates: list[Profile]) -> str:
    if len(candidates) > 1:
        raise UsageError(
            "ambiguous_label",
            f"{table.name}: cannot tell which of {listing(each.name for each in candidates)} is the label. "
            "Name it with --label.",
        )
    return candidates[0].name


def _no_label(table: Table) -> UsageError:
    if len(table.columns) == 1 and table.separator is not None:
        mark = _separator_beside_labels(table)
        separator = f"--separator {shlex.quote(mark)}" if mark else "--separator"
        cause = (
            f"has one text on each line, and no labels. If a character parts each text from its label, name "
            f"it with {separator}. If the labels are in another file, give the folder that holds both."
        )
    elif len(table.columns) == 1:
        cause = "has one column, and no labels. Add a column called `label`."
    else:
        cause = f"has no column of labels among {listing(table.columns)}. Name it with --label."
    return UsageError(
        "missing_label", f"{table.name} {cause} For rows without labels, use `gluetune predict`."
    )


def _separator_beside_labels(table: Table) -> str | None:
    """Find a mark that every line has once, with short repeating values on one side. It is only a hint."""
    lines = [line for row in table.rows[:200] if (line := as_text(row[0]))]
    sizes = {}
    for mark in sorted(set(re.findall(r"[^\w\s\"]", "".join(lines[:1])))):
        if all(line.count(mark) == 1 for line in lines):
            for side in map(set, zip(*(line.split(mark) for line in lines), strict=True)):
                if 1 < len(side) <= len(lines) / 2:
                    sizes[sum(map(len, side))] = mark
    return sizes[min(sizes)] if sizes else None


def _nested(table: Table, profiles: list[Profile]) -> list[str]:
    """Return the dotted names of the fields in the first row's objects, and in its lists of objects."""
    first = dict(zip(table.columns, table.rows[0], strict=True))
    found: list[str] = []
    for name, cell in ((each.name, first[each.name]) for each in profiles):
        items = enumerate(cell[:_ITEMS_SHOWN]) if isinstance(cell, list) else ()
        found += nested_names(name, cell)
        found += [field for position, item in items for field in nested_names(f"{name}.{position}", item)]
    return found


def listing(columns: Iterable[str]) -> str:
    return first_few((repr(column[:80]) for column in columns), 20)
