"""Train a study's jobs on this machine, with one worker process for each device."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue

import psutil

from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.studies.jobs import Job, Outcome
from gluetune.studies.worker import Worker


def parse_devices(devices: str | Sequence[str | int]) -> list[str]:
    """Return the devices that `--devices` lists, such as `cuda:0` and `cuda:1` for `0,1`.

    A device that this machine lacks is refused. One that is listed twice trains two runs at once.
    """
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


class LocalPool:
    """A `Pool` with one worker for each of `devices`. A device of None leaves the choice to each job."""

    def __init__(self, devices: Sequence[str | None]) -> None:
        self.size = len(devices)
        self._workers = [Worker(_thread_limit(self.size)) for _ in devices]
        self._threads = ThreadPoolExecutor(self.size)
        self._idle: SimpleQueue[tuple[Worker, str | None]] = SimpleQueue()
        for worker, device in zip(self._workers, devices, strict=True):
            self._idle.put((worker, device))
        self._pending: dict[Future[Outcome], Job] = {}

    def submit(self, job: Job) -> None:
        self._pending[self._threads.submit(self._run, job)] = job

    def wait(self) -> tuple[Job, Outcome]:
        future = wait(self._pending, return_when=FIRST_COMPLETED).done.pop()
        return self._pending.pop(future), future.result()

    def close(self) -> None:
        """Drop the queued jobs, and wait while the running ones save a checkpoint and stop."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(self.size) as threads:
            threads.map(Worker.close, self._workers)

    def _run(self, job: Job) -> Outcome:
        worker, device = self._idle.get()
        if device:
            job = replace(job, settings=job.settings | {"device": device})
        show_progress = self.size == 1 and not job.timing_run  # Several runs' progress would be a jumble.
        try:
            return worker.run(job, log_level=log.level if show_progress else max(log.level, logging.WARNING))
        finally:
            self._idle.put((worker, device))


def _thread_limit(num_workers: int) -> dict[str, str]:
    """Return the environment that divides the CPU cores among the workers, since each would take all."""
    if num_workers == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return {"OMP_NUM_THREADS": str(max(1, cores // num_workers))}
