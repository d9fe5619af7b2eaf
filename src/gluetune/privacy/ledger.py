"""The privacy ledger, an append-only record of every DP-SGD step taken on a data set from this machine.

Each version of a data set has its own SQLite file. A row's total ε composes all the ledgers that hold it.
"""

import hashlib
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress, product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from gluetune.data.duplicates import Hashes, text_hashes
from gluetune.errors import UsageError, newer_format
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
# Readers of `charges` need not know of these tables, so they do not raise the format.
_FURTHER_TABLES = ("runs (key TEXT PRIMARY KEY)", "texts (id INTEGER PRIMARY KEY, hashes BLOB)")
_STORED_HASH = np.dtype("<u8")
_MOST_EXACT_TOTALS = 32
_MOST_GROUPS = 8
_LOCK_SECONDS = 60

History = tuple[Event, ...]


class Shard(NamedTuple):
    """The rows that a step could read: by default all of a data set, or else one client's shard of it."""

    #: Identifies one way of partitioning the rows among clients.
    partition: str = ""
    client: str = ""


@dataclass(frozen=True)
class Ledger:
    """The SQLite file that records the private steps taken on one version of a data set."""

    path: Path
    #: The hashes of the data set's distinct texts, unless the ledger was only found on the disk.
    texts: Hashes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        """Return the ledger of these rows, which depends on their texts and not on order, ids or labels."""
        rows = sorted(
            hashlib.sha256(json.dumps(list(row.fields.values())).encode()).digest() for row in examples
        )
        name = hashlib.sha256(b"".join(rows)).hexdigest()[:32]
        return cls(ledger_folder() / f"{name}.sqlite", np.unique(text_hashes(examples)))

    def check(self) -> None:
        """Open every ledger that the total needs, so that a damaged one is reported before any step."""
        self.charges()
        self._related()

    def charge(self, attempt: str, shard: Shard, event: Event) -> None:
        """Add `event`'s steps to those of this attempt and shard. They are on disk when this returns."""
        with self._opened() as database:
            database.execute(
                "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET steps = steps + excluded.steps",
                (attempt, *shard, *event),
            )

    def register_run(self, key: str) -> None:
        """Remember that the run with this key is on these rows, so that `--resume` can check it."""
        with self._opened() as database:
            database.execute("INSERT OR IGNORE INTO runs VALUES (?)", (key,))

    def knows_run(self, key: str) -> bool:
        """Return whether `register_run` was called with this key for these rows."""
        with self._opened() as database:
            return database.execute("SELECT 1 FROM runs WHERE key = ?", (key,)).fetchone() is not None

    def charges(self) -> list[tuple[str, Shard, Event]]:
        """Return every charge, oldest first, as its attempt's id, the rows that it read, and its steps."""
        with self._opened() as database:
            rows = database.execute("SELECT * FROM charges ORDER BY rowid").fetchall()
        return [(row[0], Shard(*row[1:3]), Event(*row[3:])) for row in rows]

    def neighbours(self) -> list["Ledger"]:
        """Return the other ledgers of this machine."""
        return [Ledger(path) for path in sorted(self.path.parent.glob("*.sqlite")) if path != self.path]

    def total(self, delta: float, planned: Sequence[Event] = ()) -> float:
        """Return the total ε of the row that has spent the most, over all runs on this machine.

        Args:
            delta: The δ at which ε is stated.
            planned: Steps on all rows that are not taken yet, but should be counted as if they were.
        """
        return max(_composed([self, *others], delta, planned) for others in self._groups())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock this ledger, and every ledger that shares a row with it, against other processes."""
        with ExitStack() as locks:
            # Every process takes the locks in the same order, which prevents deadlock.
            for path in sorted(ledger.path for ledger in (self, *self._related())):
                locks.enter_context(FileLock(path.with_suffix(".lock")))
            yield

    def _related(self) -> dict["Ledger", NDArray[np.bool_]]:
        """Map each other ledger that shares a text with this one to a mask over `texts` of those it holds."""
        if self.texts is None:
            return {}
        shared = {other: np.isin(self.texts, other._stored_texts()) for other in self.neighbours()}
        return {other: rows for other, rows in shared.items() if rows.any()}

    def _groups(self) -> list[list["Ledger"]]:
        """Return the maximal sets of other ledgers that have some row of this data set in common."""
        if not (related := self._related()):
            return [[]]
        by_row = np.unique(np.stack(list(related.values()), axis=1), axis=0)
        largest: list[NDArray[np.bool_]] = []
        for group in sorted(by_row, key=np.count_nonzero, reverse=True):
            if not any((group <= other).all() for other in largest):
                largest.append(group)
            if len(largest) > _MOST_GROUPS:  # Each takes seconds to compose, and their union bounds all.
                return [list(related)]
        return [list(compress(related, group)) for group in largest]

    def _stored_texts(self) -> Hashes:
        """Read the hashes of the ledger's texts. One from the first release has none until it is reused."""
        with self._opened() as database:
            stored = database.execute("SELECT hashes FROM texts").fetchone()
        return np.frombuffer(stored[0] if stored else b"", _STORED_HASH)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection inside a transaction, creating the file and its tables if they are missing."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _LOCK_SECONDS)) as database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
                if found > FORMAT:
                    raise newer_format(self.path, found, FORMAT)
                if not found:
                    database.executescript(_SCHEMA)
                with database:
                    for table in _FURTHER_TABLES:
                        database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                    if self.texts is not None and not database.execute("SELECT id FROM texts").fetchone():
                        hashes = self.texts.astype(_STORED_HASH).tobytes()
                        database.execute("INSERT OR IGNORE INTO texts VALUES (1, ?)", (hashes,))
                    yield database
        except (OSError, sqlite3.Error) as error:
            raise UsageError(
                "bad_ledger",
                f"The privacy ledger {self.path} cannot be used: {error}. Nothing private trains without it. "
                "Restore it from a copy, or check GLUETUNE_HOME.",
            ) from error


def _composed(ledgers: Sequence[Ledger], delta: float, planned: Sequence[Event]) -> float:
    """Return the worst-case ε of a row that all of `ledgers` hold.

    The clients of one partition hold different rows, so only the worst of them counts (parallel composition).
    Different partitions add up, since the row may have been with any client of each.
    """
    partitions: dict[str, dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    partitions[""][""] += planned
    for _, shard, event in chain.from_iterable(ledger.charges() for ledger in ledgers):
        partitions[shard.partition][shard.client].append(event)
    candidates = [_most_exposed(map(_merged, clients.values())) for clients in partitions.values()]
    if math.prod(map(len, candidates)) <= _MOST_EXACT_TOTALS:
        combined = (_merged(chain(*histories)) for histories in product(*candidates))
        return max(accountant.spent(history, delta).epsilon for history in combined)
    worst = [np.max([accountant.renyi(history) for history in options], axis=0) for options in candidates]
    return accountant.renyi_epsilon(np.sum(worst, axis=0), delta)


def _merged(events: Iterable[Event]) -> History:
    """Combine the events that have the same noise and sampling rate, by adding up their steps."""
    steps: Counter[tuple[float, float]] = Counter()
    for event in events:
        steps[event.noise_multiplier, event.sample_rate] += event.steps
    return tuple(Event(*mechanism, count) for mechanism, count in sorted(steps.items()))


def _most_exposed(histories: Iterable[History]) -> list[History]:
    """Drop each history whose steps are all part of a longer one, since it cannot have the highest ε."""
    steps = {history: Counter({event[:2]: event.steps for event in history}) for history in histories}
    return [history for history in steps if not any(steps[history] < other for other in steps.values())]
