"""A run's saved predictions, read quickly and checked."""

from collections.abc import Container
from itertools import compress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read the standard one.

from gluetune.analysis.scoring import comparable
from gluetune.runs.folder import damaged
from gluetune.runs.predictions import read_predictions
from gluetune.tasks.task import Label, Task


class _Line(TypedDict):
    id: str
    prediction: Label
    label: Label
    group: NotRequired[str | None]
    tags: NotRequired[dict[str, str] | None]


# One call for a whole file, which skips the probabilities, is several times quicker than `read_predictions`.
_LINES = TypeAdapter(list[_Line], config=ConfigDict(strict=True, allow_inf_nan=False))


class AnswerSheet(NamedTuple):
    """One split's predictions as columns, in the order of the ids."""

    ids: tuple[str, ...]
    gold: tuple[Label, ...]
    predicted: tuple[Label, ...]
    groups: list[str | None]
    tags: list[dict[str, str] | None]

    def only(self, ids: Container[str]) -> "AnswerSheet":
        """Return the rows that have one of `ids`."""
        kept = [id in ids for id in self.ids]
        return AnswerSheet(
            tuple(compress(self.ids, kept)),
            tuple(compress(self.gold, kept)),
            tuple(compress(self.predicted, kept)),
            list(compress(self.groups, kept)),
            list(compress(self.tags, kept)),
        )


def read_answer_sheet(path: Path, task: Task, n: int) -> AnswerSheet:
    try:
        lines = _LINES.validate_json(b"[" + b",".join(path.read_bytes().splitlines()) + b"]")
    except (OSError, ValidationError) as error:
        read_predictions(path)  # It names the line.
        raise damaged(path, "a row has no label") from error
    lines.sort(key=itemgetter("id"))
    ids = tuple(line["id"] for line in lines)
    if not len(ids) == len(set(ids)) == n:
        raise damaged(
            path, f"it has {len(set(ids)):,} ids on {len(ids):,} lines, where {n:,} rows were scored"
        )
    gold, predicted = [line["label"] for line in lines], [line["prediction"] for line in lines]
    kinds = {"number": (float, float), "multilabel": (tuple, tuple), "entity": (tuple, str)}
    for labels, kind in zip((gold, predicted), kinds.get(task.kind, (str, str)), strict=True):
        if set(map(type, labels)) != {kind}:
            raise damaged(path, f"it has an answer that does not suit {task.name}")
    groups, tags = [line.get("group") for line in lines], [line.get("tags") for line in lines]
    return AnswerSheet(ids, tuple(comparable(task, gold)), tuple(comparable(task, predicted)), groups, tags)
