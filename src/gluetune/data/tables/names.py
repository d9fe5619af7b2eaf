"""What people call their columns, in the form that `fold` gives."""

import re


def fold(name: str) -> str:
    """A name without its letter case, its punctuation, or the `(2)` that tells it from a namesake."""
    return re.sub(r" \(\d+\)$|[\W_]+", "", name.casefold())


def column_key(name: str) -> str:
    """Fold a column's name without the `data.` that Label Studio's JSON has and its CSV lacks."""
    return fold(name.removeprefix("data."))


def is_id(name: str) -> bool:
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
