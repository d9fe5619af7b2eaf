"""A study's rows: what they are, and which of them a search may see."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gluetune.pipeline.splits import TaskSplits, split_tasks
from gluetune.privacy.ledger import Ledger
from gluetune.runs.record import SPLIT_VERSION
from gluetune.studies.settings import ROW_KEYS, Settings, request_of
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Task

_HELD_SHARE, _MOST_HELD_ROWS = 0.1, 1000


@dataclass(frozen=True)
class Rows:
    task: Task
    #: Before `limit` and `shots`.
    training: int
    scored: int
    fingerprints: tuple[str, ...]
    #: A hash of the scored rows' ids and labels, which arms must share whatever columns they read.
    answers: int
    #: The scored rows were cut from the training split, so a second cut from it would take some of them.
    carved: bool
    #: Of private training rows, their ledger and their fingerprint, which must not be stored.
    private: tuple[Ledger, str] | None = None

    @classmethod
    def of(cls, task: str | Path, settings: Settings, split_version: int = SPLIT_VERSION) -> "Rows":
        rows = division(task, settings, split_version)
        share = request_of(settings)[0].validation
        carved = rows.training.partial if rows.task.columns else isinstance(share, float) and share > 0
        # A run's key is no secret, and anyone could test a guess at a private row against a hash of them.
        training = str(len(rows.training)) if rows.ledger else rows.training.fingerprint
        given = rows.scored_with_leaks or rows.scored
        fingerprints = (training, *(split.fingerprint for split in given))
        answers = hash(frozenset((row.id, row.label) for split in given for row in split.examples))
        private = (rows.ledger, rows.training.fingerprint) if rows.ledger else None
        scored = sum(map(len, rows.scored))
        return cls(rows.task, len(rows.training), scored, fingerprints, answers, carved, private)

    @property
    def held_share(self) -> float:
        return min(_HELD_SHARE, _MOST_HELD_ROWS / self.training)


def row_settings(settings: Settings) -> Settings:
    return {
        key: value for key, value in settings.items() if key in ROW_KEYS or key in ("epsilon", "label_range")
    }


def division(task: str | Path, settings: Settings, split_version: int = SPLIT_VERSION) -> TaskSplits:
    """All the training rows and the reported ones."""
    request, table = request_of(row_settings(settings) | {"method": "full"})
    return split_tasks(
        [task], request, {} if task in BENCHMARKS else table, takes_steps=False, split_version=split_version
    )[0]


def training_table(
    task: str | Path, settings: Settings, split_version: int = SPLIT_VERSION
) -> tuple[list[dict[str, Any]], Settings]:
    """A table without its reported rows, and the settings that read it as the same task."""
    rows = division(task, settings, split_version)
    table = [
        {
            **row.fields,
            "id": row.id,
            "label": list(row.label) if isinstance(row.label, tuple) else row.label,
            "group": row.group,
        }
        for row in rows.training.examples
    ]
    roles = [*rows.task.fields, "id", "label", *(["group"] if "group" in rows.task.columns else [])]
    reading = {role: role for role in roles} | {"kind": rows.task.kind, "classes": rows.task.classes or None}
    reading["positive"] = rows.task.positive
    others = {key: value for key, value in settings.items() if key not in ROW_KEYS or key == "data_seed"}
    return [{role: row[role] for role in roles} for row in table], others | reading
