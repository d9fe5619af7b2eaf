"""What one server process holds: the open board, its workers, and its copy of the rankings."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, Request

from gluetune.board import accounts, deadlines, ranking
from gluetune.board.models import Entrant
from gluetune.board.ranking import Basis, Ranges, Snapshot
from gluetune.board.server.workers import Workers
from gluetune.board.store import Board
from gluetune.board.views import Part, Ranking

log = logging.getLogger("gluetune.board")

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_AFTER_A_FAILURE = 5


class Site:
    """Scores are always current. Rank ranges follow in the background, since they test every pair."""

    def __init__(self, board: Board, workers: int) -> None:
        self.board = board
        self.workers = Workers(board, workers)
        self._snapshots: dict[Part, Snapshot] = {}
        self._ranges: dict[Part, tuple[Basis, Ranges]] = {}
        self._reading = threading.Lock()
        self._turnstile = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.workers.running():
            ranking_task = asyncio.create_task(self._keep_ranking())
            try:
                yield
            finally:
                ranking_task.cancel()

    async def entrant(self, token: str | None) -> Entrant:
        """One at a time, which paces a rush of uploads so that readers of the ranking get in between."""
        async with self._turnstile:
            return await asyncio.to_thread(accounts.authenticate, self.board, token)

    def ranking(self, part: Part) -> Ranking:
        snapshot = self._snapshot(part)
        basis, ranges = self._ranges.get(part, (None, {}))
        return snapshot.ranking(ranges, updating=basis != snapshot.basis or not snapshot.complete)

    def _snapshot(self, part: Part) -> Snapshot:
        state = self.board.state()
        ranking.check_visible(state, part)
        with self._reading:
            if part not in self._snapshots or self._snapshots[part].revision < state.revision:
                self._snapshots[part] = ranking.snapshot(self.board, state, part)
            return self._snapshots[part]

    async def _keep_ranking(self) -> None:
        """Looking, rather than being told, also catches the deadline, the organiser and other servers."""
        while True:
            try:
                await self._rank("public")
                if (await asyncio.to_thread(self.board.state)).closed_at(deadlines.now()):
                    await self._rank("private")
            except Exception:
                log.exception("The ranking could not be brought up to date.")
                await asyncio.sleep(_SECONDS_AFTER_A_FAILURE)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def _rank(self, part: Part) -> None:
        snapshot = await asyncio.to_thread(self._snapshot, part)
        if snapshot.complete and part in self._ranges and self._ranges[part][0] == snapshot.basis:
            return
        # It queues with the uploads, so a rush is ranked once at its end and not after each one.
        async with self.workers.one() as worker:
            if not snapshot.complete:
                await worker.run(ranking.mark_privately)
            basis = (await asyncio.to_thread(self._snapshot, part)).basis
            self._ranges[part] = basis, await worker.run(ranking.rank_ranges, basis)


async def _site(request: Request) -> Site:
    return request.app.state.site


TheSite = Annotated[Site, Depends(_site)]
