"""What a run's log says of its training."""

from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from gluetune.analysis.report.experts import Routed
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Record
from gluetune.tasks.metrics import headline_metrics


class _Entry(BaseModel):
    step: int
    loss: float | None = None
    selection_score: float | None = None
    experts: dict[str, Routed] = {}


class History(NamedTuple):
    """All by step."""

    losses: dict[int, float]
    selection_scores: dict[int, float]
    #: For each layer of experts.
    routing: dict[str, dict[int, Routed]]


def read_history(folder: RunFolder, record: Record) -> History:
    history = History({}, {}, {})
    lines = folder.log.read_bytes().splitlines() if folder.log.is_file() else []
    # The log negates an error such as `mae`, so that higher is always better.
    sign = 1 if headline_metrics(record.task, record.recipe.get("metric"))[0].higher_is_better else -1
    for number, line in enumerate(lines, 1):
        try:
            entry = _Entry.model_validate_json(line)
        except ValidationError as error:
            raise damaged(folder.log, f"line {number} is not the record of a step") from error
        if entry.loss is not None:
            history.losses[entry.step] = entry.loss
        if entry.selection_score is not None:
            history.selection_scores[entry.step] = sign * entry.selection_score
        for layer, routed in entry.experts.items():
            if routed.tokens:
                history.routing.setdefault(layer, {})[entry.step] = routed
    return history
