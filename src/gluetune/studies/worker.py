"""A process that takes orders on standard input, and trains each in a process of its own.

A run's peak memory is then its own, and a run that crashes takes no other with it. Unlike the pools of
`multiprocessing`, this never runs the user's script a second time.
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
from gluetune.studies.orders import Order, Outcome, perform

_ATTEMPTS = 2
_PILOT_STEPS, _MOST_PILOT_SECONDS = 6, 120
_POLL_SECONDS = 0.05
_LOST = Notice("worker_lost", "Its process died twice. If memory ran out, try a low micro_batch_size.")


class Worker:
    """The study's end of the process, which starts on first use and again if it dies."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._starting = threading.Lock()

    def run(self, order: Order, *, log_level: int = logging.WARNING) -> Outcome:
        started = time.monotonic()
        line = json.dumps([asdict(order), log_level], default=str).encode() + b"\n"
        for _ in range(_ATTEMPTS):
            if answer := self._ask(line):
                seconds, error, mistake = answer
                return Outcome(seconds, error and Notice(**error), mistake)
        return Outcome(time.monotonic() - started, _LOST)

    def _ask(self, line: bytes) -> Any:
        with self._starting:
            if self._closed:
                return None
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **self._environment},
                start_new_session=True,  # Ctrl-C reaches a run once, through `close`.
            )
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(line)
            process.stdin.flush()
            return json.loads(process.stdout.readline())
        self._end()
        return None

    def close(self) -> None:
        """A run in progress saves a checkpoint and stops."""
        with self._starting:
            self._closed = True
        self._end()

    def _end(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.close()
            process.wait()
            process.stdout.close()


def _serve() -> None:
    # The protocol gets descriptors of its own, out of the way of whatever a plug-in prints.
    orders, answers = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    context = (
        multiprocessing.get_context("fork") if _load_for_forking() else multiprocessing.get_context("spawn")
    )
    lines: SimpleQueue[bytes] = SimpleQueue()
    ended = threading.Event()
    threading.Thread(target=_listen, args=(orders, lines, ended), daemon=True).start()
    while (line := lines.get()) and not ended.is_set():
        fields, log_level = json.loads(line)
        order = Order(**fields | {"out": Path(fields["out"])})
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_perform, args=(order, log_level, sender))
        with receiver, sender:
            outcome = _supervise(child, order, ended) or (receiver.recv() if receiver.poll() else None)
        if not ended.is_set():
            print(json.dumps(outcome, default=asdict), file=answers)
    os._exit(0)  # Unloading torch would keep the study waiting.


def _load_for_forking() -> bool:
    """Import once what every run needs, unless there is a GPU, whose driver does not survive a fork."""
    import torch

    if sys.platform != "linux" or torch.cuda.device_count() or torch.xpu.device_count():
        return False
    for module in (
        "gluetune.api.train",
        "gluetune.pipeline.scoring",
        "transformers.models.auto.modeling_auto",
    ):
        import_module(module)
    return True


def _listen(orders: IO[bytes], lines: "SimpleQueue[bytes]", ended: threading.Event) -> None:
    for line in orders:
        lines.put(line)
    ended.set()
    lines.put(b"")


def _supervise(child: BaseProcess, order: Order, ended: threading.Event) -> Outcome | None:
    """Wait for `child`. Only a pilot that was cut short has its outcome from here."""
    started, steps = time.monotonic(), RunFolder(order.out).log
    child.start()
    while child.is_alive():
        seconds = time.monotonic() - started
        if order.pilot:
            taken = steps.read_bytes().count(b"\n") if steps.exists() else 0
            if taken >= _PILOT_STEPS or seconds > _MOST_PILOT_SECONDS or ended.is_set():
                child.kill()
                child.join()
                return Outcome(seconds)
        elif ended.is_set() and child.pid:
            os.kill(child.pid, signal.SIGINT)
            child.join()
        child.join(_POLL_SECONDS)
    return None


def _perform(order: Order, log_level: int, sender: Connection) -> None:
    end_with_parent()
    log.setLevel(log_level)
    with suppress(KeyboardInterrupt):
        sender.send(perform(order))


if __name__ == "__main__":
    _serve()
