"""Writing and reading `predictions/<split>.jsonl`, which holds all that is needed to score a run again.

The worst errors also keep the start of their text, so that a report can show them once the data is gone.
"""

import heapq
import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.runs.folder import damaged
from gluetune.tasks.task import Example, Label, Prediction

_KEPT_ERRORS = 50
_KEPT_CHARACTERS = 400


class _Line(BaseModel):
    """One line of the file: an example's prediction, and its gold label if it has one."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    id: str
    prediction: Label
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    label: Label | None = None
    group: str | None = None
    tags: dict[str, str] | None = None
    fields: dict[str, str] | None = None


def write_predictions(path: Path, split: Split, predictions: Sequence[Prediction]) -> None:
    """Save one prediction for each example of `split`, as JSON Lines, atomically."""
    worst = set(worst_errors(split.examples, predictions))
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        for row, (example, prediction) in enumerate(zip(split.examples, predictions, strict=True)):
            line = {
                "id": example.id,
                "prediction": prediction.prediction,
                "confidence": prediction.confidence,
                "probabilities": prediction.probabilities,
                "label": example.label,
                "group": example.group,
                "tags": example.tags or None,
                "fields": _excerpts(example) if row in worst and example.fields else None,
            }
            present = {key: value for key, value in line.items() if value is not None}
            print(json.dumps(present, allow_nan=False, default=dict), file=file)


def read_predictions(path: Path) -> tuple[list[Example], list[Prediction]]:
    """Read a file of predictions, and refuse one that is damaged or empty.

    Returns:
        The examples that were scored, and the prediction for each. Only the worst errors have any text.
    """
    examples: dict[str, Example] = {}
    predictions: list[Prediction] = []
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                line = _parse(text, path, number)
                if line.id in examples:
                    raise _damaged(path, f"line {number} repeats the id {line.id!r}")
                examples[line.id] = Example(
                    line.id, line.fields or {}, line.label, line.group, tags=line.tags
                )
                predictions.append(Prediction(line.prediction, line.confidence, line.probabilities))
    except OSError as error:
        raise _damaged(path, f"it cannot be read ({error.strerror})") from error
    if not examples:
        raise _damaged(path, "it is empty")
    return list(examples.values()), predictions


def worst_errors(examples: Sequence[Example], predictions: Sequence[Prediction]) -> list[int]:
    """Return the positions of the 50 most confident errors or, in regression, the largest ones.

    The worst comes first, and ties keep their order.
    """
    severities = {
        row: _severity(example.label, answer)
        for row, (example, answer) in enumerate(zip(examples, predictions, strict=True))
        if example.label is not None and not _is_right(example.label, answer.prediction)
    }
    return heapq.nlargest(_KEPT_ERRORS, severities, key=severities.__getitem__)


def confidence_of(answer: Prediction) -> float | None:
    """Return a prediction's confidence or, if it has none, the probability of the predicted class."""
    if answer.confidence is None and answer.probabilities and isinstance(answer.prediction, str):
        return answer.probabilities.get(answer.prediction)
    return answer.confidence


def _is_right(gold: Label, predicted: Label) -> bool:
    """Return whether a prediction is the gold label, the gold set of labels, or one of the gold answers."""
    if not isinstance(gold, tuple):
        return gold == predicted
    return set(gold) == set(predicted) if isinstance(predicted, tuple) else predicted in gold


def _severity(gold: Label, answer: Prediction) -> float:
    if isinstance(gold, int | float) and isinstance(answer.prediction, int | float):
        return abs(gold - answer.prediction)
    return confidence_of(answer) or 0


def _excerpts(example: Example) -> dict[str, str]:
    """Return an example's text fields, each cut to 400 characters."""

    def excerpt(text: str) -> str:
        start = text if len(text) <= _KEPT_CHARACTERS else text[: _KEPT_CHARACTERS - 1] + "…"
        return start.encode(errors="replace").decode()  # Half a surrogate pair could not be read back.

    return {name: excerpt(text) for name, text in example.fields.items()}


def _parse(text: bytes, path: Path, number: int) -> _Line:
    """Parse line `number` of a file of predictions, and refuse it if it is damaged."""
    try:
        return _Line.model_validate_json(text)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        raise _damaged(path, f"line {number} has no valid {place[0] if place else 'JSON object'}") from error


def _damaged(path: Path, cause: str) -> UsageError:
    return damaged(path, cause, "run `gluetune evaluate` again")
