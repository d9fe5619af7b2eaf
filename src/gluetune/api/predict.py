"""`predict`: answer rows that may have no labels."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from gluetune.api.outputs import Outcome, check_output
from gluetune.api.results import truncation
from gluetune.data.sources import open_dataset, stream_examples
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.writing import check_writable, write_table
from gluetune.data.windows import bounded_batches
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.pipeline.predictor import open_model
from gluetune.recipes.arguments import Count, PathLike, Runtime, parse
from gluetune.tasks import catalog
from gluetune.tasks.task import Example, Prediction, Task

STANDARD_OUTPUT = "-"

Row = dict[str, Any]


class _Options(Runtime):
    top_k: Count = 1
    data_dir: Path | None = None


class Predicted(Outcome):
    """What `predict` answered, or where it wrote that."""

    task: str
    n: int
    out: str | None
    #: The rows, unless they were written to `out`.
    rows: list[Row]
    warnings: list[Notice]


def predict(
    model: PathLike,
    task: Any,
    *,
    split: str | None = None,
    as_task: str | None = None,
    top_k: int = 1,
    data_dir: PathLike | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Predicted:
    """Answer each row of `task` in order, as `id`, the input's columns, `prediction` and `confidence`.

    With `out`, the rows stream to that file in the format of its suffix (`-` is CSV on standard
    output), so the input may be larger than memory. Without it they are returned, as `rows`.
    An existing file is replaced only with `overwrite`.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options, table = parse(_Options, given | dict(table))
    target = None if out in (None, STANDARD_OUTPUT) else Path(out)
    check_writable(target)
    check_output(
        target,
        [model, task, table.get("classes"), base_model],
        overwrite=overwrite,
        data_dir=options.data_dir,
    )
    source = open_model(model, options, table, task, as_task)
    notices: list[Notice] = []
    asked, inputs = _inputs(task, source.table_task, split, options.data_dir, table, notices)
    predictor = source.predictor(asked)
    result = Predicted(task=asked.name, n=0, out=str(target) if target else None, rows=[], warnings=[])
    with_probabilities = out is None or (target is not None and target.suffix.lower() in (".json", ".jsonl"))

    def rows() -> Iterator[Row]:
        cut = blank = 0
        for piece in bounded_batches(inputs, _characters):
            if not result.n:  # Decided once, so that every row has the same columns.
                ids_are_the_inputs = all(str(columns.get("id")).strip() == row.id for row, columns in piece)
            blank += sum(example.is_blank for example, _ in piece)
            answers = predictor.unless_blank([example for example, _ in piece])
            result.n += len(piece)
            cut += answers.cut
            for (example, columns), answer in zip(piece, answers.predictions, strict=True):
                own = {
                    name: value for name, value in columns.items() if name != "id" or not ids_are_the_inputs
                }
                yield _row(example, own, _answer_columns(answer, asked, options.top_k, with_probabilities))
        result.warnings += notices
        if blank:
            result.warnings.append(
                Notice("blank_text", f"{blank:,} row(s) have no text, and got no prediction.")
            )
        result.warnings += truncation(cut, "rows", predictor.recipe.max_length) + predictor.notices()

    if out is None:
        result.rows = list(rows())
    else:
        write_table(target, rows())
    return result


def _inputs(
    source: Any,
    like: Task | None,
    split: str | None,
    data_dir: Path | None,
    table: TableOptions,
    notices: list[Notice],
) -> tuple[Task, Iterator[tuple[Example, Row]]]:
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
    """Count the columns that are only passed through too, since they are held as long as the text."""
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
    """An input column whose name is one of ours is kept, with `input_` before its name."""
    row: Row = {"id": example.id}
    for name, value in columns.items():
        while name.casefold() in ("id", *answer) or name in row:
            name = f"input_{name}"
        row[name] = value
    return row | answer
