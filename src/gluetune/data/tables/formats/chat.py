"""Conversations for fine-tuning a chat model, in which the assistant's last message is the label."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gluetune.data.tables import names
from gluetune.data.tables.cells import as_container
from gluetune.data.tables.formats.annotations import blank_is_unlabelled, first_filled, map_rows, parsed
from gluetune.data.tables.table import Table
from gluetune.errors import UsageError

#: As OpenAI, ShareGPT, Gemini and Cohere spell them.
_COLUMNS = ("messages", "conversations", "conversation", "contents")
_USER, _ASSISTANT = ("user", "human"), ("assistant", "gpt", "model", "chatbot")
_MOST_WORDS_IN_A_LABEL = 5
_CODE_FENCE = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


def matches(table: Table) -> bool:
    """Return whether the table holds conversations, and no separate text or label column.

    A conversation that has a label beside it is itself what is classified.
    """
    labelled = any(names.fold(column) in names.LABEL | {"text"} for column in table.columns)
    return not labelled and _column(table) is not None


def read(table: Table) -> Table:
    """Add the columns `text` and `label`. Instructions and earlier exchanges are no part of the text."""
    column = _column(table) or _COLUMNS[0]
    texts, labels = zip(*map_rows(table, "a conversation", lambda row: _exchange(row[column])), strict=True)
    added = table.with_columns({"text": texts, "label": labels})
    return replace(added, label_columns=("label",), read_labels=_labels)


def _column(table: Table) -> str | None:
    """Return the name of the column that holds conversations, or None."""
    for column in _COLUMNS:
        turns = as_container(first_filled(table, column))
        first = turns[0] if isinstance(turns, list) and turns else None
        if isinstance(first, Mapping) and first.keys() & {"role", "from"}:
            return column
    return None


def _exchange(cell: Any) -> tuple[str, str | None]:
    """Return what the user said since the assistant last spoke, and the closing answer if there is one."""
    said = [((turn.get("role") or turn["from"]).strip().casefold(), _content(turn)) for turn in parsed(cell)]
    answer = said.pop()[1] if said and said[-1][0] in _ASSISTANT else None
    if fenced := _CODE_FENCE.fullmatch(answer or ""):
        answer = fenced[1]
    latest = list(takewhile(lambda turn: turn[0] not in _ASSISTANT, reversed(said)))
    return "\n".join(content for role, content in reversed(latest) if role in _USER), answer


def _content(turn: Mapping[str, Any]) -> str:
    """Return the text of one message, joining its parts if it has several."""
    content = turn.get("content") or turn.get("value") or turn.get("parts") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _labels(table: Table, column: str) -> list[Any]:
    """Return the assistant's last messages as the labels, and refuse them if they are free text."""
    answers = [answer for answer in table.cells(column) if answer]
    words = sum(len(answer.split()) for answer in answers)
    if words > _MOST_WORDS_IN_A_LABEL * len(answers) and 2 * len(set(answers)) > len(answers):
        raise UsageError(
            "missing_label",
            f"{table.name}: the assistant's last messages are free text, such as {answers[0][:60]!r}, and "
            "not labels. Make each last message a label alone, or name a field that holds it with --label.",
        )
    return blank_is_unlabelled(table, column)
