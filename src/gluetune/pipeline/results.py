"""Scoring predictions, and storing them with their score in a run's folder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gluetune.analysis.scoring import score_result
from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import write_predictions
from gluetune.runs.record import Record, Rows, TaskRecord
from gluetune.tasks.task import Prediction

#: Splits, each with its predictions in row order.
Answered = Sequence[tuple[Split, Sequence[Prediction]]]


def describe_rows(splits: Iterable[Split]) -> dict[str, Rows]:
    """Return the size and the fingerprint of each split, as `run.json` keeps them."""
    return {
        each.name: Rows(n=len(each), full_size=each.full_size, fingerprint=each.fingerprint)
        for each in splits
    }


def record_scores(
    record: TaskRecord, answered: Answered, *, metric: str | None, by: str | None = None
) -> None:
    """Compute the metrics and their intervals from `answered`, and put them in `record`."""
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
    """Return a split with no texts, and with numbers for its groups, since a group may be a person's name."""
    groups: dict[str, str] = {}
    examples = [
        replace(row, fields={}, group=row.group and groups.setdefault(row.group, str(len(groups))))
        for row in split.examples
    ]
    return replace(split, examples=examples)


def finish(folder: RunFolder, record: Record) -> None:
    """Mark a run as finished, and delete its checkpoint. Call this last, once all its files are written."""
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
    """Return a warning that `cut` rows were truncated, or no warning if none were."""
    message = f"{cut:,} {rows} were longer than {max_length} tokens and were cut (--max-length)."
    return [Notice("truncated", message)] if cut else []
