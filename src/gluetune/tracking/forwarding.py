"""Copying a run's `run.json` and `log.jsonl` to trackers, as they are written.

A tracker gets nothing but what is read back from those two files, so a private run sends only what it may
record. Each tracker has its own thread, so that a slow or broken one neither delays nor stops the training.
"""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, TypeAdapter

from gluetune.analysis.formats import settings
from gluetune.files import replacing
from gluetune.messages import log
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Json, Record
from gluetune.tracking.trackers import TRACKERS, Point, Tracker

_SECONDS_BETWEEN_SENDS = 2.0


class _Sent(BaseModel):
    """What one tracker has of a run. With it, a resumed run continues the tracker's, and repeats nothing."""

    id: str | None = None
    step: int = 0
    finished: bool = False


_SENT_BY_TRACKER = TypeAdapter(dict[str, _Sent])
_tracking_file = threading.Lock()


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder) -> Iterator[list[Callable[[Json], None]]]:
    """Forward the run that is trained inside the block. Yields the listeners for the trainer."""
    forwarders = [_Forwarder(name, folder) for name in dict.fromkeys(names)]
    earlier = _written_at(folder)
    try:
        yield [forwarder.notice for forwarder in forwarders]
    except BaseException:
        if _written_at(folder) == earlier:  # The run was refused, and the folder may hold another.
            forwarders = []
        raise
    finally:
        for forwarder in forwarders:
            forwarder.end()
        for forwarder in forwarders:
            forwarder.join()


def _written_at(folder: RunFolder) -> int | None:
    return folder.record_file.stat().st_mtime_ns if folder.exists() else None


class _Forwarder(threading.Thread):
    """Follows one run's log for one tracker."""

    def __init__(self, tracker: str, folder: RunFolder) -> None:
        super().__init__(name=tracker, daemon=True)
        self._folder, self._ended, self._offset = folder, threading.Event(), 0

    def notice(self, _line: Json | None = None) -> None:
        """Start to follow the log. Until its first new line, it may hold steps that a resume will cut off."""
        if self.ident is None:
            self.start()

    def end(self) -> None:
        self._ended.set()
        self.notice()

    def run(self) -> None:
        try:
            self._forward()
        except Exception as error:
            log.warning(
                f"--track {self.name} failed: {type(error).__name__}: {error} The run is not affected. "
                f"To send the rest later, repeat the command with {self._folder.resume_flags}."
            )

    def _forward(self) -> None:
        record, sent = self._folder.read(), self._read_sent().get(self.name, _Sent())
        if sent.finished:
            return
        if record.is_private:  # Trackers note the time of each step, which would tell of its rows.
            self._ended.wait()
        tracker = TRACKERS[self.name](self._folder, _settings(record), sent.id)
        try:
            sent.id = tracker.id
            self._write_sent(sent)
            while not self._ended.wait(_SECONDS_BETWEEN_SENDS):
                self._send_new_lines(tracker, sent)
            self._send_new_lines(tracker, sent)
            record = self._folder.read()
            if record.status == "finished":
                tracker.send([(sent.step, _results(record))])
        except Exception:
            with suppress(Exception):  # The first failure is the one to report.
                tracker.close(finished=False)
            raise
        tracker.close(finished=record.status == "finished")
        sent.finished = record.status == "finished"
        self._write_sent(sent)

    def _send_new_lines(self, tracker: Tracker, sent: _Sent) -> None:
        with self._folder.log.open("rb") as log_file:
            log_file.seek(self._offset)
            whole = log_file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in whole)
        lines = [line for line in map(json.loads, whole) if line["step"] > sent.step]
        points: list[Point] = [(line.pop("step"), dict(_numbers(line))) for line in lines]
        if points:
            tracker.send([(step, values) for step, values in points if values])
            sent.step = points[-1][0]
            self._write_sent(sent)

    def _read_sent(self) -> dict[str, _Sent]:
        file = self._folder.tracking
        return _SENT_BY_TRACKER.validate_json(file.read_bytes()) if file.exists() else {}

    def _write_sent(self, sent: _Sent) -> None:
        with _tracking_file, replacing(self._folder.tracking) as draft:
            draft.write_bytes(_SENT_BY_TRACKER.dump_json(self._read_sent() | {self.name: sent}))


def _settings(record: Record) -> dict[str, str]:
    """Return the run's tasks and recipe, with each method's options as `--set` spells them."""
    recipe = dict(record.recipe)
    methods = {name: options for slot in recipe.pop("pieces", {}).values() for name, options in slot.items()}
    tasks = {"task": [learned.task.name for learned in record.learned]}
    return dict(settings(tasks | recipe | methods))


def _results(record: Record) -> dict[str, float]:
    """Return each task's final score with its interval and its metrics, and the privacy that was spent."""
    results: Json = {"epsilon": record.privacy and record.privacy.epsilon}
    for learned in record.learned:
        if result := learned.result:
            low, high = result.interval or (None, None)
            scores = {"score": result.score, "low": low, "high": high}
            scores |= result.metrics
            results |= {learned.task.name: scores} if record.further_tasks else scores
    return dict(_numbers({"final": results}))


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the numbers in nested dictionaries, under names that every tracker accepts."""
    for key, value in values.items():
        name = prefix + re.sub(r"[^\w-]+", "_", key)
        if isinstance(value, dict):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, int | float):
            yield name, float(value)
