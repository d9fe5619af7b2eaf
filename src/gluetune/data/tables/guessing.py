"""Guessing which column is the text and which is the label, and refusing where the evidence is weak.

A column that is constant, mostly empty or made of codes is never chosen for its contents. It can still make
the choice ambiguous, and then the refusal lists it too.
"""

import re
import shlex
from collections.abc import Collection, Iterable

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_text, nested_names
from gluetune.data.tables.profiles import ColumnProfile, profile_columns
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError
from gluetune.messages import first_few

#: In a table this short the labels need not repeat, and this many codes may still be classes (`P1`, `P2`).
_FEW = 20
#: A column that is filled in a smaller fraction of the rows holds remarks, and is no rival to full sentences.
_LEAST_TEXT_FRACTION = 0.1
_ITEMS_SHOWN = 3
#: Label Studio exports the address of an uploaded file, and not its contents.
_TEXT_FILE = re.compile(r"\S*/\S+\.txt")


def guess_text(table: Table, profiles: list[ColumnProfile]) -> str:
    """Return the name of the text column, and refuse if no single column stands out.

    `profiles` describe the columns that have no other role. A usual name such as `text` decides first, and
    then the contents.
    """
    if len(table.columns) == len(profiles) == 1:
        return profiles[0].name
    if table.text_columns is not None:
        profiles = [profile for profile in profiles if profile.name in table.text_columns]
        # The only field is the text, unless it is an image's address or could be an annotation.
        alone = len(profiles) == 1 and profiles[0].name not in (table.label_columns or ())
        if alone and not (profiles[0].is_metadata or profiles[0].codes):
            return profiles[0].name
    textual = [profile for profile in profiles if profile.textual and profile.folded not in names.LABEL]
    words = [profile for profile in textual if not profile.codes and not profile.constant]
    filled = [profile for profile in words if profile.mostly_filled]
    varied = [profile for profile in filled if not profile.repeats] or [
        profile for profile in filled if profile.has_phrases
    ]
    candidates = (
        [profile for profile in profiles if profile.folded == "text"]
        or [profile for profile in varied or textual if profile.folded in names.TEXT]
        or _prose(varied, words)
    )
    if len(candidates) == 1:
        return candidates[0].name
    shown = [
        *(profile.name for profile in candidates or profiles),
        *_nested_fields(table, profiles),
    ] or table.columns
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
    """Refuse a guessed text column that holds file paths, or one value while another column has prose."""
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
        fields = _nested_fields(table, profile_columns(table))
        opened = table.with_columns({name: table.cells(name) for name in fields if name not in table.columns})
        prose = [profile for profile in profile_columns(opened) if profile.textual and profile.has_phrases]
        if varied := [profile.name for profile in prose if not profile.repeats]:
            raise UsageError(
                "ambiguous_text",
                f"{table.name}: {column!r} is {cells[0][:60]!r} in every row. Name the text with "
                f"--text, such as {listing(varied)}.",
            )


def _prose(varied: list[ColumnProfile], words: list[ColumnProfile]) -> list[ColumnProfile]:
    """Return the columns that could be the text by their contents. More than one makes the choice ambiguous.

    Args:
        varied: The well-filled columns of words, which may be chosen.
        words: All columns of words. A sparse one with longer values is returned too, as a rival.
    """
    longest = max((profile.length for profile in varied), default=0)
    # Beside sentences, a column of single words holds names.
    chosen = [profile for profile in varied if 2 * profile.length > longest or profile.has_phrases]
    only_names = not any(profile.has_phrases for profile in chosen)
    longer = [profile for profile in words if profile not in chosen and profile.length > longest]
    if not only_names:
        longer = [profile for profile in longer if len(profile.values) >= _LEAST_TEXT_FRACTION * profile.rows]
    rivals = [profile for profile in longer if not profile.repeats or (only_names and profile.has_phrases)]
    return chosen and chosen + rivals


def guess_label(table: Table, taken: Collection[str]) -> tuple[str, ...]:
    """Return the label column, or several columns of 0 and 1, and refuse if the choice is unclear.

    `taken` names the columns that have another role. A usual name decides first, and then repeating values.
    """
    profiles = profile_columns(table, taken)
    usable = [profile for profile in profiles if profile.values and not profile.is_metadata]
    if table.label_columns is not None:
        annotations = [name for name in table.label_columns if name not in taken]
        return (_among_annotations(table, annotations, usable),)
    by_name = [profile for profile in profiles if profile.folded in ("label", "labels")]
    if certain := by_name or [profile for profile in profiles if profile.name in table.declared_classes]:
        return (_only(table, certain),)

    named = [profile for profile in profiles if profile.folded in names.LABEL and profile.values]
    repeating = [profile for profile in usable if profile.repeats and not profile.constant]
    if any(profile.mostly_filled and not profile.constant for profile in named):
        return (_only(table, named),)
    if named:  # Partly labelled rows look like this, but so does an optional `Tags` column.
        return (_only(table, [profile for profile in profiles if profile in named or profile in repeating]),)
    flags = [profile.name for profile in usable if profile.flags and not profile.always_true]
    some_vary = any(profile.flags and not profile.uniform for profile in usable)
    if len(flags) > 1 and some_vary and all(profile.flags for profile in repeating if profile.mostly_filled):
        return tuple(flags)
    short = [profile for profile in usable if profile.could_be_labels]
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


def _among_annotations(table: Table, columns: list[str], usable: list[ColumnProfile]) -> str:
    """Choose the label among the `columns` that a labelling tool's export marks as annotations."""
    if len(columns) == 1:
        return columns[0]
    offered = [profile for profile in usable if profile.name in columns and not profile.constant]
    candidates = [profile for profile in offered if profile.could_be_labels]
    if not candidates:
        raise UsageError(
            "missing_label",
            f"{table.name} has no annotation that labels a whole text, and gluetune does not learn spans. "
            f"If the labels are among {listing(table.text_columns or table.columns)}, name the column with "
            "--label. For rows without labels, use `gluetune predict`.",
        )
    return _only(table, candidates)


def _doubt(column: ColumnProfile) -> str | None:
    """Return why the only candidate is still unlikely to be the label column, or None if it is plausible."""
    if column.constant:
        return "it has one value in every row"
    if not column.mostly_filled:
        return "it is mostly empty"
    if column.codes and column.distinct > _FEW:
        return f"it holds codes such as {column.values[0][:40]!r}"
    if not (column.repeats or column.numeric or column.holds_lists or column.rows <= _FEW):
        return "its values hardly repeat"
    return None


def _only(table: Table, candidates: list[ColumnProfile]) -> str:
    """Return the name of the only candidate for the label column, and refuse if there are several."""
    if len(candidates) > 1:
        raise UsageError(
            "ambiguous_label",
            f"{table.name}: cannot tell which of {listing(profile.name for profile in candidates)} is the "
            "label. Name it with --label.",
        )
    return candidates[0].name


def _no_label(table: Table) -> UsageError:
    """Build the error for a table without a label column, with a remedy that fits its shape."""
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
    """Guess, for an error's hint, a character that separates each line's text from its label.

    It must occur once in every line, and have short repeating values on one side.
    """
    lines = [line for row in table.rows[:200] if (line := as_text(row[0]))]
    sizes = {}
    for mark in sorted(set(re.findall(r"[^\w\s\"]", "".join(lines[:1])))):
        if all(line.count(mark) == 1 for line in lines):
            for side in map(set, zip(*(line.split(mark) for line in lines), strict=True)):
                if 1 < len(side) <= len(lines) / 2:
                    sizes[sum(map(len, side))] = mark
    return sizes[min(sizes)] if sizes else None


def _nested_fields(table: Table, profiles: list[ColumnProfile]) -> list[str]:
    """Return the dotted names of the fields in the first row's objects, and in its lists of objects."""
    first = dict(zip(table.columns, table.rows[0], strict=True))
    found: list[str] = []
    for name, cell in ((profile.name, first[profile.name]) for profile in profiles):
        items = enumerate(cell[:_ITEMS_SHOWN]) if isinstance(cell, list) else ()
        found += nested_names(name, cell)
        found += [field for position, item in items for field in nested_names(f"{name}.{position}", item)]
    return found


def listing(columns: Iterable[str]) -> str:
    """Quote the first 20 column names for a message."""
    return first_few((repr(column[:80]) for column in columns), 20)
