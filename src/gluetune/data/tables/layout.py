"""Which column is what: from the options, else from what is already known, else from names and contents."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_number, as_text
from gluetune.data.tables.options import Column, TableOptions, listed
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError
from gluetune.messages import first_few

#: The columns of each text field, and of `label`, `id` and `group`, as in `Task.columns`.
Columns = Mapping[str, tuple[str, ...]]

TRUE = frozenset({"1", "1.0", "1,0", "true", "yes", "y", "x"})
FALSE = frozenset({"0", "0.0", "0,0", "false", "no", "n", ""})
_SAMPLE_ROWS = 2000
_POSITIONAL = re.compile(r"column \d+")
_DATE_OR_ADDRESS = re.compile(r"\d+[-/.]\d+[-/.]\d+[\d\sT:.+Z-]*([AP]M)?|\w+://\S+|\S+@\S+")


@dataclass(frozen=True)
class _Profile:
    """What a sample of one column looks like."""

    name: str
    #: Its cells that are not blank.
    values: list[str]
    rows: int
    holds_lists: bool

    @property
    def folded(self) -> str:
        return names.fold(self.name)

    @property
    def mostly_filled(self) -> bool:
        return 2 * len(self.values) >= self.rows

    @property
    def repeats(self) -> bool:
        return 2 * len(set(self.values)) <= len(self.values)

    @cached_property
    def numbers(self) -> list[float]:
        return [number for number in map(as_number, self.values) if number is not None]

    @property
    def numeric(self) -> bool:
        return len(self.numbers) == len(self.values)

    @property
    def flags(self) -> bool:
        return {value.casefold() for value in self.values} <= TRUE | FALSE

    @property
    def bookkeeping(self) -> bool:
        """Ids, row numbers, dates and links are neither the text nor the label."""
        if self.folded in names.ID or re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", self.name):
            return True
        return self.counts_up or all(map(_DATE_OR_ADDRESS.fullmatch, self.values))

    @property
    def counts_up(self) -> bool:
        whole = [number for number in self.numbers if number.is_integer()]
        return 2 < len(whole) == len(self.values) and all(a < b for a, b in pairwise(whole))

    @property
    def wordy(self) -> bool:
        return bool(self.values) and not (self.holds_lists or self.numeric or self.bookkeeping)

    @property
    def length(self) -> float:
        return sum(map(len, self.values)) / max(len(self.values), 1)


def _profiles(table: Table, taken: Iterable[str]) -> list[_Profile]:
    sample = table.rows[:: -(-len(table) // _SAMPLE_ROWS)]  # Spread out, since files come sorted by label.
    profiles = []
    for name, cells in zip(table.columns, zip(*sample, strict=True), strict=True):
        values = [text for cell in cells if (text := as_text(cell).strip())]
        lists = any(isinstance(cell, list | tuple | dict) for cell in cells)
        profiles.append(_Profile(name, values, len(sample), lists))
    excluded = set(taken)
    return [profile for profile in profiles if profile.name not in excluded]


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
    profiles = _profiles(table, reserved)
    if len(fields) == 1 or (len(fields) == 2 and chosen[1]):
        return columns | {fields[0]: (_guess_text(table, profiles),)}
    pair = _named_pair(table) or _unnamed_texts(profiles)
    if len(fields) == len(pair) == 2 and not chosen[0]:
        return dict(zip(fields, pair, strict=True))
    raise UsageError(
        "missing_text",
        f"The model reads {' and '.join(fields)}, but {table.name} has the columns "
        f"{_listing(table.columns)}. Name them with --text and --text-pair.",
    )


def _recalled_text(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    """A position says less than a name: in another file without a header, it may hold the ids."""
    found = _recalled(table, columns)
    if any(map(_POSITIONAL.fullmatch, found)):
        wordy = {profile.name for profile in _profiles(table, ()) if profile.wordy}
        return found if wordy.issuperset(found) else ()
    return found


def _named_pair(table: Table) -> list[tuple[str, ...]]:
    pair = next(filter(None, (_recalled(table, pair) for pair in names.PAIRS)), ())
    return [(column,) for column in pair]


def _unnamed_texts(profiles: list[_Profile]) -> list[tuple[str, ...]]:
    unnamed = [each for each in profiles if _POSITIONAL.fullmatch(each.name)]
    return [(each.name,) for each in unnamed if each.wordy or len(unnamed) == 2]


def _guess_text(table: Table, profiles: list[_Profile]) -> str:
    if len(table.columns) == len(profiles) == 1:
        return profiles[0].name
    wordy = [each for each in profiles if each.wordy and each.folded not in names.LABEL]
    filled = [each for each in wordy if each.mostly_filled] or wordy
    varied = [each for each in filled if not each.repeats] or filled
    longest = max((each.length for each in varied), default=0)
    candidates = (
        [each for each in profiles if each.folded == "text"]
        or [each for each in varied if each.folded in names.TEXT]
        # Beside sentences, a column of single words holds names or codes.
        or [each for each in varied if 2 * each.length > longest or _has_phrases(each)]
    )
    if len(candidates) == 1:
        return candidates[0].name
    raise UsageError(
        "ambiguous_text",
        f"{table.name}: cannot tell which of {_listing(each.name for each in candidates or profiles)} is the "
        "text. Name it with --text; repeat --text to join columns, or add --text-pair for a second text.",
    )


def _has_phrases(profile: _Profile) -> bool:
    return sum(len(value.split()) for value in profile.values) >= 3 * len(profile.values)


def _label_option(table: Table, options: TableOptions, *, required: bool) -> tuple[str, ...]:
    option = options.get("label")
    if isinstance(option, str) and table.find(option) is None:
        option = option.split(",")
    try:
        return _resolved(table, option)
    except UsageError:
        if required:
            raise
        return ()


def recall_label(table: Table, options: TableOptions, known: Columns) -> tuple[str, ...]:
    """The label's columns in a further split, which may have none. Nothing is guessed from contents."""
    found = _label_option(table, options, required=False) or _recalled(table, known.get("label", ()))
    return found or _recalled(table, ["label"])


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
    recalled = _recalled(table, known.get("label", ()))
    if recalled and not set(recalled) & set(taken):
        return recalled

    profiles = _profiles(table, [*taken, *inputs.get("id", ())])
    usable = [each for each in profiles if each.values and not each.bookkeeping]
    named = (
        [each for each in profiles if each.folded in ("label", "labels")]
        or [each for each in profiles if each.name in table.declared_classes]
        or [each for each in profiles if each.folded in names.LABEL and each.values]
    )
    flags = [each.name for each in usable if each.flags]
    repeating = [each for each in usable if each.repeats and len(set(each.values)) > 1 and each.mostly_filled]
    if not named and len(flags) > 1 and all(each.flags for each in repeating):
        return tuple(flags)
    short = [each for each in usable if each.repeats or each.holds_lists or not _has_phrases(each)]
    candidates = named or repeating or short
    if len(candidates) == 1:
        return (candidates[0].name,)
    if not candidates:
        raise UsageError(
            "missing_label",
            f"{table.name} has no column of labels among {_listing(table.columns)}. "
            "Name it with --label, or use `gluetune predict` for rows without labels.",
        )
    raise UsageError(
        "ambiguous_label",
        f"{table.name}: cannot tell which of {_listing(each.name for each in candidates)} is the label. "
        "Name it with --label.",
    )


def _listing(columns: Iterable[str]) -> str:
    return first_few((repr(column[:40]) for column in columns), 20)
