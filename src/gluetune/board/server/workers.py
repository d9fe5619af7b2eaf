"""Read and score uploads in worker processes, so that pages stay quick and no file can crash the server."""

import asyncio
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import psutil
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from gluetune.board.store import Board
from gluetune.errors import RunError, UsageError
from gluetune.processes import end_with_parent

#: The limits on reading one upload, since a few kilobytes of Parquet can expand to gigabytes.
MAX_SECONDS, MAX_BYTES = 120, 2_000_000_000
_POLL_SECONDS = 0.1
_THREADS = 2
#: Workers run at a lower priority than the server, which keeps pages quick.
_NICENESS = 10

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class Worker:
    """Runs one job at a time in a thread of the server's process, for `--workers 0`."""

    def __init__(self, board: Board) -> None:
        self._board = board

    async def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    async def run(self, job: Callable[[Board, *_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Return the result of `job(board, *arguments)`."""
        return await asyncio.to_thread(job, self._board, *arguments)

    @asynccontextmanager
    async def limited(self) -> AsyncIterator[None]:
        """Limit the time and memory of the jobs inside the block. A thread cannot be limited."""
        yield


class ProcessWorker(Worker):
    """Runs jobs in a separate process, which can be killed without losing any other upload.

    The process ends with the server, so nothing is left to record a submission that was never acknowledged.
    """

    _pool: ProcessPoolExecutor | None = None
    _process: psutil.Process | None = None

    async def start(self) -> None:
        """Start the process, or replace it if it has died."""
        if self._pool is None or not self._alive():
            self.stop()
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), end_with_parent)
            self._process = psutil.Process(await self._call(_warm_up))

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._kill()
            self._pool = None

    async def run(self, job: Callable[[Board, *_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        await self.start()
        return await self._call(job, *arguments)

    @asynccontextmanager
    async def limited(self) -> AsyncIterator[None]:
        await self.start()
        watch = asyncio.create_task(self._kill_past_limits())
        try:
            yield
        except RunError:
            if watch.done() and not watch.exception():
                raise UsageError(
                    "upload_too_large",
                    f"Reading the file took more than the limit of {MAX_SECONDS} seconds and "
                    f"{MAX_BYTES / 1e9:g} GB of memory. Send only `id` and `prediction`, as CSV.",
                ) from None
            raise
        finally:
            watch.cancel()

    async def _call(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run a job in the process, and raise a `RunError` if the process dies."""
        assert self._pool is not None
        try:
            future = self._pool.submit(_run, self._board.folder, job, *arguments)
            return await asyncio.wrap_future(future)
        except BrokenExecutor:
            self.stop()
            raise RunError("worker_died", "A scoring process ended unexpectedly.") from None

    async def _kill_past_limits(self) -> None:
        """Wait until the process exceeds its time or memory limit, and then kill it."""
        assert self._process is not None
        max_memory, deadline = self._process.memory_info().rss + MAX_BYTES, time.monotonic() + MAX_SECONDS
        while time.monotonic() < deadline and self._process.memory_info().rss < max_memory:
            await asyncio.sleep(_POLL_SECONDS)
        self._kill()

    def _alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def _kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.kill()


class Workers:
    """A pool of workers, lent out first come, first served. With a `count` of 0, threads do the work."""

    def __init__(self, board: Board, count: int) -> None:
        self._all = [(ProcessWorker if count else Worker)(board) for _ in range(count or _THREADS)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        for worker in self._all:
            self._idle.put_nowait(worker)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start every worker, and stop them when the block ends."""
        try:
            await asyncio.gather(*(worker.start() for worker in self._all))
            yield
        finally:
            for worker in self._all:
                worker.stop()

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        """Wait for an idle worker, and lend it for the block."""
        worker = await self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put_nowait(worker)


_open = cache(Board)


def _run(folder: Path, job: Callable[..., _Result], *arguments: Any) -> _Result:
    return job(_open(folder), *arguments)


def _warm_up(board: Board) -> int:
    """Prepare a new worker process for scoring, and return its process id."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, but jobs should finish.
    board.hidden_test()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    threadpool_limits(1)  # The workers already fill the cores.
    # Reading a table makes many objects and no cycles, so the usual collections only cost time.
    gc.freeze()
    gc.set_threshold(100_000)
    return os.getpid()
