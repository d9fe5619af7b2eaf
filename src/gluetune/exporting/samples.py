"""The rows that an export is checked on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gluetune.data import sampling
from gluetune.data.dataset import Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions, given
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.runs.record import Record
from gluetune.tasks.task import Example, Task

_BUILT_IN = "example/tickets"


class Sample(NamedTuple):
    task: Task
    splits: list[Split]
    #: Where the rows came from, in words.
    origin: str

    @property
    def examples(self) -> list[Example]:
        return [example for split in self.splits for example in split.examples]

    def limited(self, rows: int, seed: int) -> "Sample":
        each = max(1, rows // len(self.splits))
        return self._replace(
            splits=[sampling.limit(own, each, seed, whole_groups=True) for own in self.splits]
        )


def find_sample(
    record: Record, source: Any, split: str | None, data_dir: Path | None, table: TableOptions
) -> Sample:
    """The rows of `source`, or else of what the run was trained on, or else built-in texts."""
    reading = {"like": record.task, "data_dir": data_dir, **table}
    if source is not None:
        return _read(source, split, reading)
    chosen = split is not None or bool(given(table))
    if record.source is not None:
        try:
            return _read(record.source, split, reading)
        except UsageError as error:
            if chosen:
                raise
            log.info("The run's own data cannot be used for the check. %s", error)
    elif chosen:
        raise UsageError("bad_option", "The run does not say where its data is. Name the rows with --task.")
    return _built_in(record.task)


def _read(source: Any, split: str | None, reading: Mapping[str, Any]) -> Sample:
    try:
        dataset = open_dataset(source, **reading)
        splits = dataset.splits(split)
    except UsageError as error:
        if error.code != "missing_label":
            raise
        dataset = open_dataset(source, labels=False, **reading)
        splits = dataset.splits(split)
    return Sample(dataset.task, splits, f"{dataset.task.name} ({', '.join(own.name for own in splits)})")


def _built_in(task: Task) -> Sample:
    """Without labels. A task of several fields gets neighbouring texts in them."""
    (tickets,) = open_dataset(_BUILT_IN).splits("train")
    texts = [example.fields["text"] for example in tickets.examples]
    examples = [
        Example(str(row), {field: texts[row - shift] for shift, field in enumerate(task.fields)})
        for row in range(len(texts))
    ]
    return Sample(task, [replace(tickets, examples=examples)], "built-in sample texts")
