"""The hidden test set: its labels, and which rows are public. Nothing here is ever sent to anyone."""

import zlib
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, TypeAdapter

from gluetune.analysis.scoring import Scored
from gluetune.board.schemas import Part
from gluetune.data.dataset import Split
from gluetune.data.tables.names import fold
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Example, Label, Task

#: Maps a task's name to one list of predictions for each split, in row order.
Predictions = dict[str, list[list[Label]]]

_PREDICTIONS = TypeAdapter(Predictions)


class HiddenRow(NamedTuple):
    """One test row as the board stores it, without its text.

    Attributes:
        id: The id that entrants see in the download.
        source_id: The id in the organiser's file.
        public: Whether the row counts for the public score, and not for the final ranking.
        question: MultiRC's question, by which its exact match is counted.
        digest: The `text_digest` of the row's longest text.
    """

    id: str
    source_id: str
    label: Label
    public: bool
    group: str | None = None
    question: str | None = None
    digest: int | None = None

    def example(self) -> Example:
        """Return the row as a labelled example for the metrics."""
        tags = None if self.question is None else {"question": self.question}
        return Example(self.id, {}, self.label, self.group, tags=tags)


def text_digest(text: str) -> int:
    """Return a checksum of `text` that ignores how a spreadsheet has quoted, escaped or spaced it."""
    return zlib.crc32(fold(text).encode(errors="replace"))


def as_benchmark(task: Task) -> Benchmark:
    """Return the task's benchmark, or wrap a user's task in one, whose title names its files."""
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
    """One task of the hidden test set. `rows` maps each split's name to its rows."""

    task: Task
    diagnostic: bool
    rows: dict[str, list[HiddenRow]]

    @cached_property
    def unlabelled(self) -> list[Split]:
        """The splits without labels. Uploads are checked against these, so no refusal reveals a label."""
        return [
            Split(name, [Example(row.id, {}) for row in rows], len(rows)) for name, rows in self.rows.items()
        ]

    def scored(self, predictions: list[list[Label]], part: Part) -> Scored:
        """Pair each split's public or private rows with their predictions, ready for the metrics."""
        return [
            (split, list(compress(labels, chosen)))
            for (split, chosen), labels in zip(self._parts[part], predictions, strict=True)
        ]

    @cached_property
    def _parts(self) -> dict[Part, list[tuple[Split, list[bool]]]]:
        """Map each part to its splits, each with a mask that selects the part's rows."""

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


class HiddenTest(BaseModel):
    """All of a board's hidden tasks. The database stores it as compressed JSON."""

    tasks: list[HiddenTask]

    @property
    def ranked_tasks(self) -> list[HiddenTask]:
        """The tasks that count for the score, which leaves out diagnostic sets."""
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
    """Return predictions as the compressed JSON that the database stores."""
    return zlib.compress(_PREDICTIONS.dump_json(predictions), level=3)


def unpack_predictions(packed: bytes) -> Predictions:
    """Read predictions from the compressed JSON that the database stores."""
    return _PREDICTIONS.validate_json(zlib.decompress(packed))
