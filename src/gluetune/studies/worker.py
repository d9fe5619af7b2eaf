"""A worker process, which reads jobs from standard input and trains each in a new child process.

Each run's peak memory is thus measured separately, and a run that crashes takes no other with it. Unlike the
pools of `multiprocessing`, a worker never runs the user's script a second time.
"""

import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from gluetune.messages import Notice, log
from gluetune.processes import end_with_parent
from gluetune.runs.folder import RunFolder
from gluetune.studies.footprint import Footprint, measure_footprint
from gluetune.studies.jobs import Job, Outcome, run_job

_ATTEMPTS = 2
_TIMED_STEPS, _MAX_TIMING_SECONDS = 6, 120
_POLL_SECONDS, _MEASURING_SECONDS = 0.05, 5
_PRELOADED = ("gluetune.pipeline.run", "transformers.models.auto.modeling_auto")
_LOST = Notice("worker_lost", "The run's process died twice. If memory ran out, set a low micro_batch_size.")


class Worker:
    """A handle on one worker process, which starts on first use and starts again if it dies."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._start_lock = threading.Lock()

    def run(self, job: Job, *, log_level: int = logging.WARNING) -> Outcome:
        """Train `job` and wait for its outcome. If its process dies, it is resumed once."""
        started = time.monotonic()
        line = json.dumps([asdict(job), log_level], default=str).encode() + b"\n"
        for _ in range(_ATTEMPTS):
            if reply := self._send(line):
                seconds, error, is_usage_error, footprint, _ = reply
                return Outcome(
                    seconds, error and Notice(**error), is_usage_error, footprint and Footprint(*footprint)
                )
        return Outcome(time.monotonic() - started, _LOST)

    def _send(self, line: bytes) -> Any:
        """Send a job to the process, and return its JSON reply, or None if the worker or the run died."""
        with self._start_lock:
            if self._closed:
                return None
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **self._environment},
                start_new_session=True,  # Ctrl-C must reach a run only once, through `close`.
            )
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(line)
            process.stdin.flush()
            return json.loads(process.stdout.readline())
        self._stop_process()
        return None

    def close(self) -> None:
        """Stop the worker for good. A run in progress saves a checkpoint first."""
        with self._start_lock:
            self._closed = True
        self._stop_process()

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.close()
            process.wait()
            process.stdout.close()


def _main() -> None:
    """Train each job that arrives on standard input and print its outcome, until that input closes."""
    # The protocol moves to new file descriptors, so that whatever a plug-in prints cannot corrupt it.
    requests, replies = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    context = multiprocessing.get_context("fork") if _preload() else multiprocessing.get_context("spawn")
    lines: SimpleQueue[bytes] = SimpleQueue()
    closed = threading.Event()
    threading.Thread(target=_read_lines, args=(requests, lines, closed), daemon=True).start()
    while (line := lines.get()) and not closed.is_set():
        fields, log_level = json.loads(line)
        job = Job(**fields | {"out": Path(fields["out"])})
        ours, theirs = context.Pipe()
        child = context.Process(target=_run_in_child, args=(job, log_level, theirs))
        with ours, theirs:
            outcome = _supervise(child, job, ours, closed) or (ours.recv() if ours.poll() else None)
        if not closed.is_set():
            print(json.dumps(outcome, default=asdict), file=replies)
    os._exit(0)  # Unloading torch would keep the study waiting.


def _preload() -> bool:
    """Import the modules that every run needs if runs can be forked, and return whether they can.

    They cannot on a machine with a GPU, whose driver does not survive a fork.
    """
    import torch

    if sys.platform != "linux" or torch.cuda.device_count() or torch.xpu.device_count():
        return False
    for module in _PRELOADED:
        import_module(module)
    return True


def _read_lines(stream: IO[bytes], lines: "SimpleQueue[bytes]", closed: threading.Event) -> None:
    for line in stream:
        lines.put(line)
    closed.set()
    lines.put(b"")


def _supervise(child: BaseProcess, job: Job, pipe: Connection, closed: threading.Event) -> Outcome | None:
    """Start `child` and wait for it, interrupting it once `closed` is set.

    Returns:
        The outcome of a timing run that was killed after its few steps. Any other child sends its outcome.
    """
    started, step_log = time.monotonic(), RunFolder(job.out).log
    child.start()
    while child.is_alive():
        seconds = time.monotonic() - started
        if job.timing_run:
            steps = step_log.read_bytes().count(b"\n") if step_log.exists() else 0
            if steps >= _TIMED_STEPS or seconds > _MAX_TIMING_SECONDS or closed.is_set():
                pipe.send("measure")
                footprint = (
                    pipe.recv().footprint if pipe.poll(0 if closed.is_set() else _MEASURING_SECONDS) else None
                )
                child.kill()
                child.join()
                return Outcome(time.monotonic() - started, footprint=footprint)
        elif closed.is_set() and child.pid:
            os.kill(child.pid, signal.SIGINT)
            child.join()
        child.join(_POLL_SECONDS)
    return None


def _run_in_child(job: Job, log_level: int, pipe: Connection) -> None:
    end_with_parent()
    log.setLevel(log_level)
    if job.timing_run:
        threading.Thread(target=_measure_when_asked, args=(pipe,), daemon=True).start()
    with suppress(KeyboardInterrupt):
        pipe.send(_with_footprint(run_job(job)))


def _measure_when_asked(pipe: Connection) -> None:
    """Answer the worker's one request, which comes just before it kills a timing run."""
    with suppress(EOFError):
        pipe.recv()
        pipe.send(_with_footprint(Outcome(0.0)))


def _with_footprint(outcome: Outcome) -> Outcome:
    with suppress(RuntimeError):  # After one CUDA error, every later call raises it again.
        return outcome._replace(footprint=measure_footprint())
    return outcome


if __name__ == "__main__":
    _main()
