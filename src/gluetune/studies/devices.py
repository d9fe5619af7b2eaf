"""Training on this machine, one run at a time on each device."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

import psutil

from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.studies.orders import Order, Outcome
from gluetune.studies.worker import Worker


def parse_devices(devices: str | Sequence[str | int]) -> list[str]:
    """`0,1` is `cuda:0,cuda:1`. A device that is named twice trains two runs at once."""
    items = [str(item).strip() for item in (devices.split(",") if isinstance(devices, str) else devices)]
    if not items or not all(items):
        raise UsageError("bad_option", f"--devices is {devices!r}. Give a list, such as 0,1 or cpu,cpu.")
    names = [f"cuda:{item}" if item.isdecimal() else item.lower() for item in items]
    for name in (name for name in names if name != "cpu"):
        from gluetune.core.devices import find_device

        try:
            find_device(name)
        except UsageError as error:
            raise UsageError(error.code, error.message.replace("--device", "--devices", 1)) from None
    return names


class Devices:
    def __init__(self, names: Sequence[str | None]) -> None:
        self.size = len(names)
        self.workers = [Worker(_threads(self.size)) for _ in names]
        self.threads = ThreadPoolExecutor(self.size)
        self._idle: SimpleQueue[tuple[Worker, str | None]] = SimpleQueue()
        for slot in zip(self.workers, names, strict=True):
            self._idle.put(slot)
        self._pending: dict[Future[Outcome], Order] = {}

    def submit(self, order: Order) -> None:
        self._pending[self.threads.submit(self._run, order)] = order

    def wait(self) -> tuple[Order, Outcome]:
        future = wait(self._pending, return_when=FIRST_COMPLETED).done.pop()
        return self._pending.pop(future), future.result()

    def _run(self, order: Order) -> Outcome:
        worker, device = slot = self._idle.get()
        alone = self.size == 1 and not order.pilot  # Several runs' progress would be a jumble.
        try:
            return worker.run(
                replace(order, settings=order.settings | {"device": device}) if device else order,
                log_level=log.level if alone else max(log.level, logging.WARNING),
            )
        finally:
            self._idle.put(slot)


@contextmanager
def on_devices(names: Sequence[str | None]) -> Iterator[Devices]:
    """None leaves the device to the study's file."""
    pool = Devices(names)
    try:
        yield pool
    finally:
        pool.threads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(pool.size) as closing:
            closing.map(Worker.close, pool.workers)


def _threads(workers: int) -> dict[str, str]:
    """Left alone, each worker would take every core."""
    if workers == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return {"OMP_NUM_THREADS": str(max(1, cores // workers))}
