"""The state of one server process: the open board, its workers, and its cached rankings."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, Request

from gluetune.board import accounts, ranking, submissions
from gluetune.board.models import Entrant
from gluetune.board.ranking import Ranges, RankInputs, Snapshot
from gluetune.board.schemas import Account, Part, Ranking, RankingRow
from gluetune.board.server.workers import Workers
from gluetune.board.store import Board

log = logging.getLogger("gluetune.board")

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5


class ServerState:
    """Serves rankings from a cache. Scores are always current, and rank ranges follow in the background."""

    def __init__(self, board: Board, workers: int) -> None:
        self.board = board
        self.workers = Workers(board, workers)
        self._snapshots: dict[Part, Snapshot] = {}
        self._ranges: dict[Part, tuple[RankInputs, Ranges]] = {}
        self._snapshot_lock = threading.Lock()
        self._authentication_lock = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the workers and the background ranking for as long as the server runs."""
        async with self.workers.running():
            ranking_task = asyncio.create_task(self._keep_ranking())
            try:
                yield
            finally:
                ranking_task.cancel()

    async def entrant(self, token: str | None) -> Entrant:
        """Return the entrant who holds `token`.

        Tokens are checked one at a time, which paces a rush of uploads so that readers of the ranking get a
        turn.
        """
        async with self._authentication_lock:
            return await asyncio.to_thread(accounts.authenticate, self.board, token)

    def ranking(self, part: Part) -> Ranking:
        """Return the current ranking, with the latest rank ranges that have been computed."""
        snapshot = self._snapshot(part)
        inputs, ranges = self._ranges.get(part, (None, {}))
        return snapshot.ranking(ranges, updating=inputs != snapshot.inputs or not snapshot.complete)

    def account(self, entrant: Entrant) -> Account:
        """Return an entrant's account, with their rows in the rankings that can be shown."""
        account = submissions.account(self.board, entrant)
        account.public = self._row(entrant, "public")
        if self.board.state().closed:
            account.final = self._row(entrant, "private")
        account.entries = len(self._snapshot("public").rows)
        return account

    def _row(self, entrant: Entrant, part: Part) -> RankingRow | None:
        """Return an entrant's row in a ranking, even if the organiser has hidden it from others."""
        rows = (*self.ranking(part).rows, *self._snapshot(part).hidden)
        return next((row for row in rows if row.name == entrant.name), None)

    def _snapshot(self, part: Part) -> Snapshot:
        """Return the cached ranking, reading it again if the board has changed."""
        state = self.board.state()
        ranking.check_visible(state, part)
        with self._snapshot_lock:
            if part not in self._snapshots or self._snapshots[part].revision < state.revision:
                self._snapshots[part] = ranking.snapshot(self.board, state, part)
            return self._snapshots[part]

    async def _keep_ranking(self) -> None:
        """Keep rank ranges current. Polling also notices the deadline, the organiser and other servers."""
        while True:
            try:
                await self._rank("public")
                if (await asyncio.to_thread(self.board.state)).closed:
                    await self._rank("private")
            except Exception:
                log.exception("The ranking could not be brought up to date.")
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    async def _rank(self, part: Part) -> None:
        """Compute one ranking's missing private scores and rank ranges in a worker, if they are stale."""
        snapshot = await asyncio.to_thread(self._snapshot, part)
        if snapshot.complete and part in self._ranges and self._ranges[part][0] == snapshot.inputs:
            return
        # Ranking queues behind the uploads, so a rush is ranked once at its end and not after each upload.
        async with self.workers.one() as worker:
            if not snapshot.complete:
                await worker.run(ranking.score_private_rows)
            inputs = (await asyncio.to_thread(self._snapshot, part)).inputs
            self._ranges[part] = inputs, await worker.run(ranking.rank_ranges, inputs)


async def _site(request: Request) -> ServerState:
    return request.app.state.server


Server = Annotated[ServerState, Depends(_site)]
