"""Every private step that was ever taken on a data set from this machine. Nothing is taken back."""

import hashlib
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gluetune.errors import UsageError
from gluetune.home import ledger_folder
from gluetune.privacy import accountant
from gluetune.privacy.accountant import Event
from gluetune.tasks.task import Example

FORMAT = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS charges (
    attempt TEXT, division TEXT, client TEXT, noise_multiplier REAL, sample_rate REAL, steps INTEGER,
    PRIMARY KEY (attempt, division, client, noise_multiplier, sample_rate)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_MOST_EXACT_TOTALS = 32
_LOCK_SECONDS = 60

History = tuple[Event, ...]


class Holder(NamedTuple):
    """Which of a data set's rows a step could read: all, or one client's in one way of dividing them."""

    division: str = ""
    client: str = ""


@dataclass(frozen=True)
class Ledger:
    path: Path

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Self:
        """A data set is known by its texts, whatever their order, ids, labels and file."""
        rows = sorted(
            hashlib.sha256(json.dumps(list(row.fields.values())).encode()).digest() for row in examples
        )
        return cls(ledger_folder() / f"{hashlib.sha256(b''.join(rows)).hexdigest()[:32]}.sqlite")

    def charge(self, attempt: str, holder: Holder, event: Event) -> None:
        """On disk by the time that this returns."""
        with self._opened() as database:
            database.execute(
                "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET steps = steps + excluded.steps",
                (attempt, *holder, *event),
            )

    def register_run(self, key: str) -> None:
        """Remember that the run with this key is on these rows, so that `--resume` can check it."""
        with self._opened() as database:
            database.execute("INSERT OR IGNORE INTO runs VALUES (?)", (key,))

    def knows_run(self, key: str) -> bool:
        with self._opened() as database:
            return database.execute("SELECT 1 FROM runs WHERE key = ?", (key,)).fetchone() is not None

    def charges(self) -> list[tuple[str, Holder, Event]]:
        with self._opened() as database:
            rows = database.execute("SELECT * FROM charges ORDER BY rowid").fetchall()
        return [(row[0], Holder(*row[1:3]), Event(*row[3:])) for row in rows]

    def total(self, delta: float, planned: Sequence[Event] = ()) -> float:
        """ε for the most exposed row, if the `planned` steps on all rows were taken too.

        Clients of one division hold different rows, so they do not add up. Across divisions, a row
        may have been with any client of each.
        """
        divisions: dict[str, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
        divisions[""][""] += planned
        for _, holder, event in self.charges():
            divisions[holder.division][holder.client].append(event)
        candidates = [_most_exposed(map(_merged, clients.values())) for clients in divisions.values()]
        if math.prod(map(len, candidates)) <= _MOST_EXACT_TOTALS:
            histories = (_merged(chain(*each)) for each in product(*candidates))
            return max(accountant.spent(history, delta).epsilon for history in histories)
        worst = [np.max([accountant.renyi(history) for history in own], axis=0) for own in candidates]
        return accountant.renyi_epsilon(np.sum(worst, axis=0), delta)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _LOCK_SECONDS)) as database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
                if found > FORMAT:
                    raise UsageError(
                        "newer_format",
                        f"{self.path} has format {found}, and this gluetune reads up to {FORMAT}. "
                        "Upgrade gluetune.",
                    )
                if not found:
                    database.executescript(_SCHEMA)
                with database:
                    # Readers of `charges` need not know of this table, so it does not raise the format.
                    database.execute("CREATE TABLE IF NOT EXISTS runs (key TEXT PRIMARY KEY)")
                    yield database
        except (OSError, sqlite3.Error) as error:
            raise UsageError(
                "bad_ledger",
                f"The privacy ledger {self.path} cannot be used: {error}. Nothing private trains without it. "
                "Restore it from a copy, or check GLUETUNE_HOME.",
            ) from error


def _merged(events: Iterable[Event]) -> History:
    steps: Counter[tuple[float, float]] = Counter()
    for event in events:
        steps[event.noise_multiplier, event.sample_rate] += event.steps
    return tuple(Event(*mechanism, count) for mechanism, count in sorted(steps.items()))


def _most_exposed(histories: Iterable[History]) -> list[History]:
    """Without those that are another one with fewer steps."""
    distinct = {history: Counter({event[:2]: event.steps for event in history}) for history in histories}
    return [own for own, steps in distinct.items() if not any(steps < other for other in distinct.values())]
