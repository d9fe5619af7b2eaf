"""The usual names of text, label and id columns, normalised by `fold`."""

import re


def fold(name: str) -> str:
    """Normalise a column's name: drop letter case, punctuation and the `(2)` that marks a repeated name."""
    return re.sub(r" \(\d+\)$|[\W_]+", "", name.casefold())


def column_key(name: str) -> str:
    """Fold a column's name without the `data.` that Label Studio's JSON has and its CSV lacks."""
    return fold(name.removeprefix("data."))


def is_id(name: str) -> bool:
    """Return whether a column's name suggests ids, as `idx`, `ticket_id` and `userId` do."""
    return column_key(name) in ID or bool(re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name))


TEXT = frozenset(
    {"text", "texts", "sentence", "content", "body", "message", "review", "comment", "tweet", "document"}
    | {"query", "utterance", "description", "question", "input", "reviewtext", "commenttext"}
)
PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
#: Unlike `label`, these say that even numbers in the column are names.
CATEGORY = frozenset({"class", "classes", "category", "categories", "intent", "topic", "tags"})
CLASS = CATEGORY | {"label", "labels", "goldlabel"}
NUMBER = frozenset({"score", "rating", "stars", "similarity"})
LABEL = CLASS | NUMBER | {"target", "sentiment", "emotion"}
ID = frozenset({"id", "idx", "index", "nr", "no", "row", "uid", "uuid", "unnamed0"})
KNOWN = TEXT | LABEL | ID | {name for pair in PAIRS for name in pair}
