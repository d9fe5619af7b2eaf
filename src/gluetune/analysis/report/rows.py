"""Reads a run's scored rows, and marks each one right or wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.predictions import confidence_of, read_predictions, worst_errors
from gluetune.runs.record import Record
from gluetune.tasks.metrics import METRICS, Answers
from gluetune.tasks.task import Example, Prediction, Task


@dataclass(frozen=True, slots=True)
class ScoredRow:
    """One scored example, with its prediction and whether that was right."""

    split: str
    example: Example
    answer: Prediction
    right: bool

    @property
    def confidence(self) -> float | None:
        return confidence_of(self.answer)


def read_rows(folder: RunFolder, record: Record) -> list[ScoredRow]:
    """Return the rows of all the scored splits. A private run's rows come without their text."""
    splits = record.result.splits if record.result else {}
    rows = [row for split in splits for row in _read_split(folder, record.task, split)]
    if record.is_private:  # A private run of format 1 kept the text of its worst errors.
        return [replace(row, example=replace(row.example, fields={})) for row in rows]
    return rows


def worst_rows(rows: Sequence[ScoredRow]) -> list[ScoredRow]:
    """Return the worst mistakes in order: the most confident ones or, for numbers, the largest."""
    ranked = worst_errors([row.example for row in rows], [row.answer for row in rows])
    # The metric forgives an entity's case and punctuation, which the ranking does not.
    return [rows[position] for position in ranked if not rows[position].right]


def _read_split(folder: RunFolder, task: Task, split: str) -> list[ScoredRow]:
    """Read one split's saved predictions, and mark them as the accuracy or exact-match metric does."""
    path = folder.predictions(split)
    examples, predictions = read_predictions(path)
    if unlabelled := [example.id for example in examples if example.label is None]:
        raise damaged(path, f"the row with id {unlabelled[0]!r} has no label")
    answers = Answers(task, examples, [each.prediction for each in predictions])
    correct = METRICS["em" if task.kind == "entity" else "accuracy"].tally(answers).rows.toarray()[:, 0]
    right = {example.id for example, is_correct in zip(answers.examples, correct, strict=True) if is_correct}
    return [
        ScoredRow(split, example, answer, example.id in right)
        for example, answer in zip(examples, predictions, strict=True)
    ]
