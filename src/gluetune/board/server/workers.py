"""Processes that read and score uploads, so that pages stay quick and no file can take the server down."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from gluetune.board.store import Board
from gluetune.errors import RunError, UsageError

#: For reading one upload. A few kilobytes of Parquet can describe gigabytes.
MAX_SECONDS, MAX_BYTES = 120, 2_000_000_000
_SECONDS_BETWEEN_LOOKS = 0.1
_THREADS = 2
#: Pages come before scoring.
_NICENESS = 10

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Job = Callable[Concatenate[Board, _Arguments], _Result]


class Worker:
    """Runs one job at a time, in a thread of the server's own process."""

    def __init__(self, board: Board) -> None:
        self._board = board

    async def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    async def run(
        self, job: Job[_Arguments, _Result], *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        return await asyncio.to_thread(job, self._board, *arguments, **keywords)

    @asynccontextmanager
    async def limited(self) -> AsyncIterator[None]:
        """Around a job on a stranger's file. A thread cannot be stopped."""
        yield


class ProcessWorker(Worker):
    """A pool of one, so that ending it costs no other upload."""

    _pool: ProcessPoolExecutor | None = None
    _process: psutil.Process | None = None

    async def start(self) -> None:
        if self._pool is None or not self._alive():
            self.stop()
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
            self._process = psutil.Process(await self._call(_warm_up))

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._kill()
            self._pool = None

    async def run(
        self, job: Job[_Arguments, _Result], *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        await self.start()
        return await self._call(job, *arguments, **keywords)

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

    async def _call(self, job: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
        assert self._pool is not None
        try:
            future = self._pool.submit(_run, self._board.folder, job, *arguments, **keywords)
            return await asyncio.wrap_future(future)
        except BrokenExecutor:
            self.stop()
            raise RunError("worker_died", "A scoring process ended unexpectedly.") from None

    async def _kill_past_limits(self) -> None:
        assert self._process is not None
        most, last = self._process.memory_info().rss + MAX_BYTES, time.monotonic() + MAX_SECONDS
        while time.monotonic() < last and self._process.memory_info().rss < most:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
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
    """First come, first served. With a `count` of 0, threads do the work."""

    def __init__(self, board: Board, count: int) -> None:
        self._all = [(ProcessWorker if count else Worker)(board) for _ in range(count or _THREADS)]
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        for worker in self._all:
            self._idle.put_nowait(worker)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await asyncio.gather(*(worker.start() for worker in self._all))
            yield
        finally:
            for worker in self._all:
                worker.stop()

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        worker = await self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put_nowait(worker)


_open = cache(Board)


def _run(folder: Path, job: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    return job(_open(folder), *arguments, **keywords)


def _warm_up(board: Board) -> int:
    board.exam()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    threadpool_limits(1)  # The workers already fill the cores.
    # Reading a table makes many objects and no cycles, so the usual collections only cost time.
    gc.freeze()
    gc.set_threshold(100_000)
    return os.getpid()


def _end_with_parent() -> None:
    """A killed server must leave nobody behind to record a submission that it never acknowledged."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, but jobs should finish.
    threading.Thread(target=watch, daemon=True).start()
