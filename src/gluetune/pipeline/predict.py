"""Predicting a stream of rows, and laying each answer out beside the input's columns."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.data.tables.classes import chosen_classes
from gluetune.data.tables.declaration import declare
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions
from gluetune.data.windows import bounded_batches
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.pipeline.predictor import open_model
from gluetune.pipeline.results import truncation
from gluetune.recipes.arguments import PathLike, PromptArguments
from gluetune.recipes.options import Count
from gluetune.tasks import catalog
from gluetune.tasks.task import Example, Kind, Prediction, Task

Row = dict[str, Any]


class PredictArguments(PromptArguments):
    """The validated options of `gluetune.predict`, which documents them."""

    split: str | None = None
    as_task: str | None = None
    top_k: Count = 1
    data_dir: Path | None = None


class PredictionStream:
    """A loaded model and its input, which is read and predicted one bounded batch at a time."""

    def __init__(self, model: PathLike, source: Any, args: PredictArguments, table: TableOptions) -> None:
        #: These two are complete once `rows` has been read to its end.
        self.warnings: list[Notice] = []
        self.count = 0
        opened = open_model(model, args, table, source, args.as_task)
        like = task_of_classes(table) if opened.for_task else opened.table_task
        self.task, self._inputs = _inputs(source, like, args.split, args.data_dir, table, self.warnings)
        self._predictor, self._top_k = opened.predictor(self.task), args.top_k

    def rows(self, *, with_probabilities: bool) -> Iterator[Row]:
        """Yield each input row with its prediction."""
        cut = blank = 0
        for batch in bounded_batches(self._inputs, _characters):
            if not self.count:  # This is decided once, so that every row has the same columns.
                repeats_id = all(str(columns.get("id")).strip() == row.id for row, columns in batch)
            blank += sum(example.is_blank for example, _ in batch)
            answers = self._predictor.unless_blank([example for example, _ in batch])
            self.count += len(batch)
            cut += answers.cut
            for (example, columns), answer in zip(batch, answers.predictions, strict=True):
                kept = {name: value for name, value in columns.items() if name != "id" or not repeats_id}
                yield _row(example, kept, _answer_columns(answer, self.task, self._top_k, with_probabilities))
        if blank:
            self.warnings.append(
                Notice("blank_text", f"{blank:,} row(s) have no text, and got no prediction.")
            )
        self.warnings += (
            truncation(cut, "rows", self._predictor.recipe.max_length) + self._predictor.notices()
        )


def task_of_classes(table: TableOptions) -> Task | None:
    """Return the task that `--classes` alone declares, for a model that has none of its own."""
    kind: Kind = chosen_kind(table) or "class"
    if not (classes := chosen_classes(table)) and kind != "number":
        return None
    fields = ["text", "text_pair"] if table.get("text_pair") else ["text"]
    return declare("table", kind, classes, dict.fromkeys(fields, ()))


def _inputs(
    source: Any,
    like: Task | None,
    split: str | None,
    data_dir: Path | None,
    table: TableOptions,
    notices: list[Notice],
) -> tuple[Task, Iterator[tuple[Example, Row]]]:
    """Return the task of `source`, and a stream of its examples, each with the columns to pass through."""
    if isinstance(source, str) and catalog.find(source):
        dataset = open_dataset(source, data_dir=data_dir, **table)
        splits = dataset.splits(split)
        return dataset.task, (
            (example, {**({"split": each.name} if len(splits) > 1 else {}), **example.fields})
            for each in splits
            for example in each.examples
        )
    if like is None:
        raise UsageError(
            "unnamed_labels", "This model has no classes of its own. Name them with --classes A,B,…"
        )
    return like, stream_examples(source, like=like, split=split, notices=notices, **table)


def _characters(row: tuple[Example, Row]) -> int:
    """Return a row's size in characters. Columns that only pass through count too, since they take memory."""
    example, columns = row
    cells = sum(len(cell) for cell in columns.values() if isinstance(cell, str))
    return max(cells, sum(map(len, example.fields.values())))  # A text may come from a nested field.


def _answer_columns(answer: Prediction, task: Task, top_k: int, with_probabilities: bool) -> Row:
    """Return the same columns for every row of a task, also for one that got no answer."""
    columns: Row = {"prediction": answer.prediction, "confidence": answer.confidence}
    if task.kind == "number":
        return columns
    if top_k > 1:
        # Where several labels may apply, `prediction` is a set, so the likeliest needs a column too.
        first_rank = 1 if task.kind == "multilabel" else 2
        # Under class weights the prediction may not be the likeliest, and still has rank 1.
        likeliest = sorted(
            (answer.probabilities or {}).items(), key=lambda item: (item[0] != answer.prediction, -item[1])
        )
        for rank in range(first_rank, top_k + 1):
            name, probability = likeliest[rank - 1] if rank <= len(likeliest) else (None, None)
            columns |= {f"prediction_{rank}": name, f"confidence_{rank}": probability}
    if with_probabilities:
        columns["probabilities"] = answer.probabilities and dict(answer.probabilities)
    return columns


def _row(example: Example, columns: Mapping[str, Any], answer: Row) -> Row:
    """Join an input row and its answer. An input column named like one of ours gets the prefix `input_`."""
    row: Row = {"id": example.id}
    for name, value in columns.items():
        while name.casefold() in ("id", *answer) or name in row:
            name = f"input_{name}"
        row[name] = value
    return row | answer
