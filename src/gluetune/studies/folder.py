"""A study's folder. Only finished runs of the file as it is now are in view, at `ARM/TASK/seed-N`.

Everything else is kept under `.store`, by its key: runs in progress, a search's trials, warm starts, and
runs that the file no longer asks for.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.messages import log
from gluetune.runs.folder import STUDY_LABEL, RunFolder, damaged
from gluetune.runs.record import SPLIT_VERSION, Record

FORMAT = 1
_STORE, _LOCK = ".store", ".lock"


class Place(NamedTuple):
    """Where a run is shown, and what its record must then say."""

    path: Path
    arm: str
    searched: bool


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.store = path, path / _STORE
        self._shown = {_key_in(label): label.parent for label in path.glob(f"[!.]*/*/seed-*/{STUDY_LABEL}")}
        self._records: dict[str, Record | None] = {}

    @classmethod
    @contextmanager
    def claimed(cls, out: Path) -> Iterator["StudyFolder"]:
        path = out.resolve()
        if path.is_file() or (any(path.glob("*")) and not (path / _STORE).is_dir()):
            raise UsageError("not_a_study", f"{out} exists and is not a study. Choose a new or empty --out.")
        lock = FileLock(path / _STORE / _LOCK, blocking=False)
        try:
            (path / _STORE).mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                "study_busy", f"Another study is running in {out}. Wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise UsageError("bad_output", f"--out {out} cannot be written: {error.strerror}.") from None
        try:
            yield cls(path)
        finally:
            lock.release()

    def run(self, key: str) -> RunFolder:
        return RunFolder(self._shown.get(key, self.store / key))

    def record(self, key: str) -> Record | None:
        """As first seen, until `reread`. A run that is ending is thus left alone until its worker is done."""
        if key not in self._records:
            self._records[key] = self.run(key).read() if self.run(key).exists() else None
        return self._records[key]

    def reread(self, key: str) -> None:
        self._records.pop(key, None)

    def arrange(self, wanted: Mapping[str, Place]) -> None:
        """Show the `wanted` runs, and store all others."""
        stale = self._shown.keys() - wanted.keys()
        for key in stale:
            shown = self._shown.pop(key)
            shown.rename(self.store / key)
            for parent in shown.parents[:2]:
                with suppress(OSError):
                    parent.rmdir()
        if stale:
            log.info("Moved %s run(s) that the file does not now ask for to %s.", len(stale), self.store)
        for key in wanted.keys() - self._shown.keys():
            self._show(key, wanted[key])

    def _show(self, key: str, place: Place) -> None:
        run = self.run(key)
        record = run.read()
        record.arm = place.arm
        for protocol in (own.protocol for own in record.learned):
            if place.searched and protocol.selected_on == "none":
                protocol.selected_on = "holdout"
        run.write(record)
        with replacing(run.path / STUDY_LABEL) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "key": key}) + "\n", encoding="utf-8")
        target = self.path / place.path
        target.parent.mkdir(parents=True, exist_ok=True)
        self._shown[key] = run.path.rename(target)


def split_version_of(out: Path) -> int:
    """Return how a study cuts validation rows from a table. It keeps to the way of its first runs."""
    for file in (*out.glob("[!.]*/*/seed-*/run.json"), *out.glob(f"{_STORE}/*/run.json")):
        with suppress(UsageError):
            if RunFolder(file.parent).read().format == 1:
                return 1
    return SPLIT_VERSION


def _key_in(label: Path) -> str:
    try:
        return Path(json.loads(label.read_bytes())["key"]).name
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(label, "it does not name its run") from error
