"""The hidden rows: their labels, and which of them are public. Nothing here is ever sent to anyone."""

import zlib
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, TypeAdapter

from gluetune.analysis.scoring import Scored
from gluetune.board.views import Part
from gluetune.data.dataset import Split
from gluetune.data.tables.names import fold
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Example, Label, Task

#: By task name, each split's predictions in row order.
Predictions = dict[str, list[list[Label]]]

_PREDICTIONS = TypeAdapter(Predictions)


class HiddenRow(NamedTuple):
    #: The id that entrants know, and the one in the organiser's file.
    id: str
    own_id: str
    label: Label
    public: bool
    group: str | None = None
    #: MultiRC's exact match is counted by question.
    question: str | None = None
    #: `text_digest` of its longest text.
    digest: int | None = None

    def example(self) -> Example:
        tags = None if self.question is None else {"question": self.question}
        return Example(self.id, {}, self.label, self.group, tags=tags)


def text_digest(text: str) -> int:
    """Alike however a spreadsheet has quoted, escaped or spaced the text."""
    return zlib.crc32(fold(text).encode(errors="replace"))


def as_benchmark(task: Task) -> Benchmark:
    """A user's task gets a title too, which names its folder in the download and its file in a zip."""
    if not task.columns:
        return BENCHMARKS[task.name]
    unpublished: dict[str, Any] = dict.fromkeys(
        ("summary", "folder", "hub_repo", "hub_config", "citation", "licence"), ""
    )
    return Benchmark(
        title=task.name.replace("/", "-").lstrip(".") or "task",
        task=task,
        sizes={},
        scored=("test",),
        **unpublished,
    )


class HiddenTask(BaseModel):
    task: Task
    diagnostic: bool
    #: By split.
    rows: dict[str, list[HiddenRow]]

    @cached_property
    def unlabelled(self) -> list[Split]:
        """What an upload is checked against, so that no rejection can depend on a label."""
        return [
            Split(name, [Example(row.id, {}) for row in rows], len(rows)) for name, rows in self.rows.items()
        ]

    def scored(self, predictions: list[list[Label]], part: Part) -> Scored:
        return [
            (split, list(compress(labels, chosen)))
            for (split, chosen), labels in zip(self._parts[part], predictions, strict=True)
        ]

    @cached_property
    def _parts(self) -> dict[Part, list[tuple[Split, list[bool]]]]:
        def part(name: str, *, public: bool) -> tuple[Split, list[bool]]:
            chosen = [row.public == public for row in self.rows[name]]
            if not any(chosen):  # With no private rows, the final ranking is on the public ones.
                chosen = [True] * len(chosen)
            examples = [row.example() for row in compress(self.rows[name], chosen)]
            return Split(name, examples, len(examples)), chosen

        return {
            "public": [part(name, public=True) for name in self.rows],
            "private": [part(name, public=False) for name in self.rows],
        }


class Exam(BaseModel):
    tasks: list[HiddenTask]

    @property
    def ranked_tasks(self) -> list[HiddenTask]:
        return [hidden for hidden in self.tasks if not hidden.diagnostic]

    @property
    def higher_is_better(self) -> bool:
        return headline_metrics(self.tasks[0].task)[0].higher_is_better

    def pack(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls.model_validate_json(zlib.decompress(packed))


def pack_predictions(predictions: Predictions) -> bytes:
    return zlib.compress(_PREDICTIONS.dump_json(predictions), level=3)


def unpack_predictions(packed: bytes) -> Predictions:
    return _PREDICTIONS.validate_json(zlib.decompress(packed))
