"""Reads a run's saved predictions quickly, and checks them."""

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
    """The fields of a line of a predictions file that a comparison needs."""

    id: str
    prediction: Label
    label: Label
    group: NotRequired[str | None]
    tags: NotRequired[dict[str, str] | None]


# One call for a whole file, which skips the probabilities, is several times quicker than `read_predictions`.
_LINES = TypeAdapter(list[_Line], config=ConfigDict(strict=True, allow_inf_nan=False))


class SavedPredictions(NamedTuple):
    """One split's gold labels and predictions as columns, sorted by id."""

    ids: tuple[str, ...]
    gold: tuple[Label, ...]
    predicted: tuple[Label, ...]
    groups: tuple[str | None, ...]
    tags: tuple[dict[str, str] | None, ...]

    def only(self, ids: Container[str]) -> "SavedPredictions":
        """Return the rows that have one of `ids`."""
        kept = [id in ids for id in self.ids]
        return SavedPredictions._make(tuple(compress(column, kept)) for column in self)


def read_saved_predictions(path: Path, task: Task, n: int) -> SavedPredictions:
    """Read one split's predictions file, and refuse it unless it has `n` rows that suit the task."""
    try:
        lines = _LINES.validate_json(b"[" + b",".join(path.read_bytes().splitlines()) + b"]")
    except (OSError, ValidationError) as error:
        read_predictions(path)  # This slower reader raises an error that names the bad line.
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
    groups, tags = tuple(line.get("group") for line in lines), tuple(line.get("tags") for line in lines)
    gold_labels, predictions = tuple(comparable(task, gold)), tuple(comparable(task, predicted))
    return SavedPredictions(ids, gold_labels, predictions, groups, tags)
