"""Prodigy's `db-out`. Its `answer` accepts or rejects a `label`, or the options chosen in `accept`."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from gluetune.data.tables.cells import as_container, as_text
from gluetune.data.tables.formats.annotations import DISPUTED, Row, consensus, map_rows, merged
from gluetune.data.tables.table import NoLabel, Table

_TOOL = "Prodigy"
_ANSWERS = {"accept", "reject", "ignore"}
_NOT_ACCEPTED = NoLabel("whose answer in Prodigy was reject or ignore")
_IGNORED = NoLabel("whose answer in Prodigy was ignore")


class _Annotation(NamedTuple):
    """One row of a Prodigy export: an annotator's answer about one text."""

    answer: str
    #: The binary interface asks about one label, and the choice interface gives the chosen ones.
    asked: str
    chosen: list[Any] | None


def matches(table: Table) -> bool:
    """Return whether the table has Prodigy's `answer` column, beside a label or an input hash."""
    present = set(table.columns)
    if "answer" not in present or present.isdisjoint({"label", "accept", "_input_hash"}):
        return False
    answers = set(map(_answer, table.cells("answer"))) - {""}
    return bool(answers) and (answers <= _ANSWERS or "_input_hash" in present)


def read(table: Table) -> Table:
    """Mark the label column of a Prodigy export. The labels depend on `answer` as well as on that column."""
    columns: list[str] = [column for column in ("accept", "label") if column in table.columns]
    if not {"spans", "tokens", "relations"} & set(table.columns):
        columns.append("answer")  # Without a label to ask about, the text itself was accepted or rejected.
    return replace(table, label_columns=tuple(columns[:1]), read_labels=_labels)


def _labels(table: Table, _: str) -> list[Any]:
    """Return a label for each row of a Prodigy export, which may have several rows about one text.

    A text's first row gets the consensus of all its annotations, and its other rows are marked as left out.
    """
    annotations = map_rows(table, _TOOL, _annotation)
    asked = {vote.asked for vote in annotations if vote.answer != "ignore" and vote.asked}
    yes_or_no = len(asked) <= 1 and all(vote.chosen is None for vote in annotations)

    def combine(about_one_text: list[_Annotation]) -> Any:
        """Return the label that all the annotations of one text amount to."""
        answered = [vote for vote in about_one_text if vote.answer != "ignore"]
        if not answered:
            return _IGNORED if yes_or_no else _NOT_ACCEPTED
        if yes_or_no:
            return consensus(vote.answer for vote in answered)
        choices = [vote.chosen for vote in answered if vote.answer == "accept" and vote.chosen is not None]
        return consensus(choices) if choices else _accepted_labels(answered, asked)

    # Prodigy gives the annotations of one text, by any annotator and about any label, one input hash.
    hashes = table.cells("_input_hash") if "_input_hash" in table.columns else [None] * len(table)
    texts = table.cells("text") if "text" in table.columns else [None] * len(table)
    keys = [
        (as_text(key), as_text(text)) if as_text(key) or as_text(text) else index
        for index, (key, text) in enumerate(zip(hashes, texts, strict=True))
    ]
    return merged(keys, annotations, combine)


def _answer(cell: Any) -> str:
    return as_text(cell).strip().casefold()


def _annotation(row: Row) -> _Annotation:
    """Parse one row, replacing the numbers of any chosen options with their names."""
    answer = _answer(row["answer"]) or "ignore"
    if answer not in _ANSWERS:
        raise ValueError(answer)
    label, accepted = as_text(row.get("label")).strip(), as_container(row.get("accept"))
    if accepted is None or (label and not accepted and not row.get("options")):
        return _Annotation(answer, label, None)
    options = as_container(row.get("options")) or []
    names = {option["id"]: option.get("text") for option in options if not isinstance(option["id"], str)}
    return _Annotation(answer, "", [names.get(option) or option for option in accepted])


def _accepted_labels(answered: list[_Annotation], every_label: set[str]) -> Any:
    """Return the labels that were accepted more often than rejected, or `NoLabel` if that is unclear.

    Rejecting some labels does not say which one applies. Rejecting them all says that none does.
    """
    votes = Counter[str]()
    for vote in answered:
        if vote.asked:
            votes[vote.asked] += 1 if vote.answer == "accept" else -1
    if 0 in votes.values():
        return DISPUTED
    accepted = [label for label, balance in votes.items() if balance > 0]
    return accepted if accepted or (votes and votes.keys() == every_label) else _NOT_ACCEPTED
