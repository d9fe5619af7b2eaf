"""What the scoring functions return, and how a scored run is completed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from gluetune.analysis.scoring import score_result
from gluetune.api.outputs import Outcome
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import write_predictions
from gluetune.runs.record import Record, Result, Rows, TaskRecord
from gluetune.tasks.task import Prediction

#: Splits, each with its predictions in row order.
Answered = Sequence[tuple[Split, Sequence[Prediction]]]


class Evaluation(Result, Outcome):
    """A score with its interval."""

    task: str
    #: Of two classes, the one that precision, recall and F1 are about.
    positive: str | None = None
    #: The run's folder, if one was written.
    run: str | None
    #: How many rows were left out of the score, because the model had learned them.
    leak: int = 0
    warnings: list[Notice]

    @classmethod
    def of(cls, record: TaskRecord, folder: RunFolder | None, **more: Any) -> Self:
        unscored = Result(split=None, n=0, metric=None, score=None, interval=None, metrics={}, splits={})
        run = str(folder.path) if folder else None
        return cls(
            **dict(record.result or unscored),
            task=record.task.name,
            positive=record.task.positive_class,
            run=run,
            leak=record.leak,
            warnings=record.warnings,
            **more,
        )


def describe_rows(splits: Iterable[Split]) -> dict[str, Rows]:
    return {
        each.name: Rows(n=len(each), full_size=each.full_size, fingerprint=each.fingerprint)
        for each in splits
    }


def record_scores(
    record: TaskRecord, answered: Answered, *, metric: str | None, by: str | None = None
) -> None:
    if not answered:
        return
    labels = [(split, [each.prediction for each in predictions]) for split, predictions in answered]
    record.result, notices = score_result(record.task, labels, metric=metric, by=by)
    record.warnings += notices
    record.protocol.split = record.result.split
    record.protocol.complete = not record.result.partial


def keep_predictions(folder: RunFolder, answered: Answered, *, private: bool = False) -> None:
    """Write each split's predictions. Those of a `private` model go without any text of their rows."""
    for split, predictions in answered:
        write_predictions(
            folder.predictions(split.name), _without_text(split) if private else split, predictions
        )


def _without_text(split: Split) -> Split:
    """A group may be a person's name, so it becomes a number. A benchmark's metrics need its tags."""
    groups: dict[str, str] = {}
    examples = [
        replace(row, fields={}, group=row.group and groups.setdefault(row.group, str(len(groups))))
        for row in split.examples
    ]
    return replace(split, examples=examples)


def finish(folder: RunFolder, record: Record) -> None:
    """The record is written last, so a run that says it is finished has all its files."""
    record.status = "finished"
    folder.write(record)
    folder.checkpoint.unlink(missing_ok=True)


def store(folder: RunFolder, record: Record, answered: Answered, *, overwrite: bool) -> None:
    """Write a run that involved no training."""
    with folder.claimed():
        folder.check_free(overwrite=overwrite)
        with folder.rewritten() as new:
            new.begin(record)
            keep_predictions(new, answered, private=record.is_private)
            finish(new, record)


def truncation(cut: int, rows: str, max_length: int | None) -> list[Notice]:
    message = f"{cut:,} {rows} were longer than {max_length} tokens and were cut (--max-length)."
    return [Notice("truncated", message)] if cut else []
