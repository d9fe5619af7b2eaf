"""The rows that an export is checked on."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gluetune.data import sampling
from gluetune.data.dataset import Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions, given
from gluetune.data.tables.splits import ALL
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.runs.record import Record
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text

_BUILT_IN = "example/tickets"


class Sample(NamedTuple):
    task: Task
    splits: list[Split]
    #: Where the rows came from, in words.
    origin: str
    #: How many rows there were to draw from.
    available: int
    #: The user chose these rows, with `--task` or `--split`.
    is_given: bool = False
    #: The run's training rows came from these.
    was_trained_on: bool = False

    @property
    def examples(self) -> list[Example]:
        return [example for split in self.splits for example in split.examples]

    def limited(self, rows: int, seed: int) -> "Sample":
        each = max(1, rows // len(self.splits))
        return self._replace(
            splits=[sampling.limit(split, each, seed, whole_groups=True) for split in self.splits]
        )


def find_sample(
    record: Record, source: Any, split: str | None, data_dir: Path | None, table: TableOptions
) -> Sample:
    """The rows of `source`, or else of what the run was trained on, or else built-in texts."""
    reading = {"like": record.task, "data_dir": data_dir, **table}
    if source is not None:
        return _read(record, source, split, reading)._replace(is_given=True)
    chosen = split is not None or bool(given(table))
    if record.source is not None:
        try:
            return _read(record, record.source, split, reading)._replace(is_given=chosen)
        except UsageError as error:
            if chosen:
                raise
            log.info("The run's own data cannot be used for the check. %s", error)
    elif chosen:
        raise UsageError("bad_option", "The run does not say where its data is. Name the rows with --task.")
    return _built_in(record.task)


def _read(record: Record, source: Any, split: str | None, reading: Mapping[str, Any]) -> Sample:
    try:
        dataset = open_dataset(source, **reading)
        splits = dataset.splits(split)
    except UsageError as error:
        if error.code != "missing_label":
            raise
        dataset = open_dataset(source, labels=False, **reading)
        splits = dataset.splits(split)
    names = [each.name for each in splits]
    origin = f"{_name_of(source, dataset.task)} ({', '.join(names)})"
    splits = [kept for each in splits if len(kept := _with_text(dataset.task, each))]
    if not splits:
        raise UsageError("no_text", f"The rows of {origin} have no text. Name others with --task.")
    is_own = isinstance(source, str | os.PathLike) and record.source in (source, str(Path(source).resolve()))
    trained = {record.request.get("train_split") or "train", ALL}
    return Sample(
        dataset.task,
        splits,
        origin,
        sum(map(len, splits)),
        was_trained_on=is_own and bool(trained & {*names}),
    )


def _name_of(source: Any, task: Task) -> str:
    """A table that is read like the run's own gets the run's task name, which would misname it."""
    if not task.columns:
        return task.name
    if not isinstance(source, str | os.PathLike) or source == "-":
        return "the given table"
    return Path(source).resolve().stem if Path(source).exists() else os.fspath(source)


def _with_text(task: Task, split: Split) -> Split:
    """A blank row gets no answer from the run or the export, so it has nothing to compare."""
    kept = [
        row
        for row in split.examples
        if not row.is_blank and any(render_text(template, row) for template in task.inputs)
    ]
    return replace(split, examples=kept)


def _built_in(task: Task) -> Sample:
    """Without labels. A task of several fields gets neighbouring texts in them."""
    (tickets,) = open_dataset(_BUILT_IN).splits("train")
    texts = [example.fields["text"] for example in tickets.examples]
    examples = [
        Example(str(row), {field: texts[row - shift] for shift, field in enumerate(task.fields)})
        for row in range(len(texts))
    ]
    return Sample(task, [replace(tickets, examples=examples)], "built-in sample texts", len(examples))
