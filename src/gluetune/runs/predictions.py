"""A run's `predictions/<split>.jsonl`, which holds all that is needed to score it again."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.tasks.task import Example, Label, Prediction


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    id: str
    prediction: Label
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    label: Label | None = None
    group: str | None = None
    tags: dict[str, str] | None = None


def write_predictions(path: Path, split: Split, predictions: Sequence[Prediction]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        for example, prediction in zip(split.examples, predictions, strict=True):
            line = {
                "id": example.id,
                "prediction": prediction.prediction,
                "confidence": prediction.confidence,
                "probabilities": prediction.probabilities,
                "label": example.label,
                "group": example.group,
                "tags": example.tags or None,
            }
            present = {key: value for key, value in line.items() if value is not None}
            print(json.dumps(present, allow_nan=False, default=dict), file=file)


def read_predictions(path: Path) -> tuple[list[Example], list[Prediction]]:
    """The rows that were scored, without their text, and what was predicted for each."""
    examples: dict[str, Example] = {}
    predictions: list[Prediction] = []
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                line = _parse(text, path, number)
                if line.id in examples:
                    raise _damaged(path, f"line {number} repeats the id {line.id!r}")
                examples[line.id] = Example(line.id, {}, line.label, line.group, tags=line.tags)
                predictions.append(Prediction(line.prediction, line.confidence, line.probabilities))
    except OSError as error:
        raise _damaged(path, f"it cannot be read ({error.strerror})") from error
    if not examples:
        raise _damaged(path, "it is empty")
    return list(examples.values()), predictions


def _parse(text: bytes, path: Path, number: int) -> _Line:
    try:
        return _Line.model_validate_json(text)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        raise _damaged(path, f"line {number} has no valid {place[0] if place else 'JSON object'}") from error


def _damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
        "damaged_run",
        f"{path} is damaged: {cause}. Restore the run from a copy, or run `gluetune evaluate` again.",
    )
