"""Predicting a stream of rows, and laying each answer out beside the input's columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gluetune.analysis import occlusion
from gluetune.data.sources import open_dataset, stream_examples
from gluetune.data.tables.classes import chosen_classes
from gluetune.data.tables.declaration import declare
from gluetune.data.tables.kinds import chosen_kind
from gluetune.data.tables.options import TableOptions
from gluetune.data.windows import bounded_batches
from gluetune.errors import UsageError
from gluetune.messages import Notice, log
from gluetune.pipeline.opening import open_model
from gluetune.pipeline.results import truncation
from gluetune.progress import StreamProgress, reporting_to
from gluetune.recipes.arguments import PathLike, PromptArguments
from gluetune.recipes.options import Confidence, Count
from gluetune.tasks import catalog
from gluetune.tasks.task import Example, Kind, Prediction, Task

Row = dict[str, Any]

_EXPLAINED_AT_ONCE = 16


class PredictArguments(PromptArguments):
    """The validated options of `gluetune.predict`, which documents them."""

    split: str | None = None
    as_task: str | None = None
    top_k: Count = 1
    min_confidence: Confidence | None = None
    explain: bool = False
    data_dir: Path | None = None


class PredictionStream:
    """A loaded model and its input, which is read and predicted one bounded batch at a time."""

    def __init__(self, model: PathLike, source: Any, args: PredictArguments, table: TableOptions) -> None:
        #: These three are complete once `rows` has been read to its end.
        self.warnings: list[Notice] = []
        self.count = self.withheld = 0
        opened = open_model(model, args, table, source, args.as_task)
        like = task_of_classes(table) if opened.for_task else opened.table_task
        self.task, self._inputs = _inputs(source, like, args.split, args.data_dir, table, self.warnings)
        self.threshold = opened.threshold.unless_given(args.min_confidence, self.task)
        self.warnings += self.threshold.notices()
        self._predictor, self._top_k, self._explains = opened.predictor(self.task), args.top_k, args.explain
        if prompted := self._predictor.prompted:
            if args.min_confidence and prompted.prompting.answer_by == "generation":
                raise UsageError(
                    "bad_option",
                    "A model that writes its answers gives no confidence. Drop --min-confidence.",
                )
            if args.explain and prompted.pretrained is None:
                log.info("--explain sends one more request for each word of each row.")

    def rows(self, *, with_probabilities: bool) -> Iterator[Row]:
        """Yield each input row with its prediction."""
        cut = blank = 0
        shown = StreamProgress("Explaining" if self._explains else "Predicting")
        for batch, is_last in _windows(self._inputs):
            if not self.count:  # This is decided once, so that every row has the same columns.
                repeats_id = all(str(columns.get("id")).strip() == row.id for row, columns in batch)
            examples = [example for example, _ in batch]
            blank += sum(example.is_blank for example in examples)
            with shown.window(len(batch), is_last=is_last) as show:
                with reporting_to() if self._explains else nullcontext():
                    answers, cut_in_batch = self._predictor.unless_blank(examples)
                words = self._explained(examples, answers, show) if self._explains else None
            self.count += len(batch)
            self.withheld += sum(map(self.threshold.withholds, answers))
            cut += cut_in_batch
            for at, ((example, columns), answer) in enumerate(zip(batch, answers, strict=True)):
                kept = {name: value for name, value in columns.items() if name != "id" or not repeats_id}
                ours = _answer_columns(answer, self.task, self._top_k, with_probabilities)
                ours["prediction"] = self.threshold.applied(answer).prediction
                if words is not None:
                    ours |= _explanation_columns(words[at], with_weights=with_probabilities)
                yield _row(example, kept, ours)
        if blank:
            self.warnings.append(
                Notice("blank_text", f"{blank:,} row(s) have no text, and got no prediction.")
            )
        self.warnings += (
            truncation(cut, "rows", self._predictor.recipe.max_length) + self._predictor.notices()
        )

    def _explained(
        self, examples: Sequence[Example], answers: Sequence[Prediction], show: Callable[[int], None]
    ) -> list[list[occlusion.Weighed]]:
        """Return the words that mattered most in each row, and show how many rows are done."""

        def predict(copies: Sequence[Example]) -> list[Prediction]:
            with reporting_to():
                return self._predictor.unless_blank(copies).predictions

        prompted = self._predictor.prompted
        unparsed = len(prompted.unparsed) if prompted else 0
        words: list[list[occlusion.Weighed]] = []
        for start in range(0, len(examples), _EXPLAINED_AT_ONCE):
            rows = slice(start, start + _EXPLAINED_AT_ONCE)
            words += occlusion.explain(self.task, examples[rows], answers[rows], predict)
            show(len(words))
        if prompted:  # The warning about unclear replies counts the user's rows alone.
            del prompted.unparsed[unparsed:]
        return words


def _windows(inputs: Iterator[tuple[Example, Row]]) -> Iterator[tuple[list[tuple[Example, Row]], bool]]:
    """Yield the rows in bounded batches, each with whether it is the last."""
    ahead = list(islice(inputs, 1))
    while ahead:
        batch = next(bounded_batches(chain(ahead, inputs), _characters))
        ahead = list(islice(inputs, 1))
        yield batch, not ahead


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


def _explanation_columns(words: Sequence[occlusion.Weighed], *, with_weights: bool) -> Row:
    columns: Row = {"explanation": tuple(each.word for each in words)}
    return columns | {"explanation_weights": [each.weight for each in words]} if with_weights else columns


def _row(example: Example, columns: Mapping[str, Any], answer: Row) -> Row:
    """Join an input row and its answer. An input column named like one of ours gets the prefix `input_`."""
    row: Row = {"id": example.id}
    for name, value in columns.items():
        while name.casefold() in ("id", *answer) or name in row:
            name = f"input_{name}"
        row[name] = value
    return row | answer
