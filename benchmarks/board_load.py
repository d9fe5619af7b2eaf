"""A board in the last minute before its deadline, and then the same with the server killed halfway.

    python benchmarks/board_load.py [--database postgresql://... --kill-database postgresql://...]

200 entrants each upload 10,000 rows, all at once, while the ranking is read ten times a second, as a page and
as JSON in turn. Server, database and clients share the machine. Each PostgreSQL database must be empty,
with its password in PGPASSWORD or ~/.pgpass.
"""

import argparse
import asyncio
import csv
import logging
import multiprocessing
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import numpy as np
import psutil

from gluetune import board
from gluetune.board.store import Board
from gluetune.messages import log

ENTRANTS, ROWS, SECONDS, MILLISECONDS = 200, 10_000, 60, 200
CLASSES = np.array(["no", "yes"])


class Contest:
    def __init__(self, folder: Path, database: str | None, metric: str) -> None:
        generator = np.random.default_rng(0)
        labels = generator.choice(CLASSES, ROWS)
        rows = [{"text": f"row {row}", "label": str(label)} for row, label in enumerate(labels)]
        board.create(folder, rows, per_day=2, database=database, metric=metric, seed=0)
        board.invite(folder, [{"name": f"team {n}"} for n in range(ENTRANTS + 1)], out=folder / "tokens.csv")
        with (folder / "tokens.csv").open() as file:
            self.bearers = [{"Authorization": f"Bearer {row['token']}"} for row in csv.DictReader(file)]
        with Board(folder) as opened:
            gold = np.array([row.label == "yes" for row in opened.hidden_test()[1].tasks[0].rows["test"]])
        self.folder = folder
        self.files = []
        for error_rate in generator.uniform(0.05, 0.4, ENTRANTS + 1):
            answers = CLASSES[(gold ^ (generator.random(ROWS) < error_rate)).astype(int)]
            self.files.append(
                "id,prediction\n" + "".join(f"{n},{label}\n" for n, label in enumerate(answers))
            )

    @contextmanager
    def serving(self) -> Iterator[tuple[httpx.AsyncClient, subprocess.Popen]]:
        logged = self.folder / "log"
        command = [sys.executable, "-m", "gluetune", "board", "serve", str(self.folder), "--port", "0"]
        with logged.open("w") as stream, subprocess.Popen(command, stderr=stream) as server:
            try:
                while not (url := re.search(r"http://\S+", logged.read_text())):
                    assert server.poll() is None, logged.read_text()
                    time.sleep(0.05)
                httpx.get(f"{url[0]}/health", timeout=120)
                limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
                yield httpx.AsyncClient(base_url=url[0], timeout=300, limits=limits), server
            finally:
                server.send_signal(signal.SIGINT)

    async def submit(self, http: httpx.AsyncClient, entrant: int, key: str = "only") -> int:
        """The reply's status, or 0 if there was none."""
        form = {"files": {"file": ("mine.csv", self.files[entrant])}, "data": {"key": key}}
        try:
            return (await http.post("/api/submissions", headers=self.bearers[entrant], **form)).status_code
        except httpx.TransportError:
            return 0

    async def counts(self, http: httpx.AsyncClient) -> list[int]:
        """How many submissions the board has from each entrant."""
        accounts = [await http.get("/api/account", headers=bearer) for bearer in self.bearers[:ENTRANTS]]
        return [len(account.json()["submissions"]) for account in accounts]


def read_ranking(url: str, pipe: Connection) -> None:
    """In a process of its own, so that sending the uploads adds nothing to the times."""

    async def timed(http: httpx.AsyncClient, route: str) -> float:
        start = time.perf_counter()
        (await http.get(route)).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    async def until_told() -> list[float]:
        # Requests leave on a timetable, so a stalled server cannot spare itself the next ones.
        requests, routes = [], cycle(["/", "/api/ranking"])
        async with httpx.AsyncClient(base_url=url, timeout=300) as http:
            pipe.send("reading")
            while not pipe.poll():
                requests.append(asyncio.create_task(timed(http, next(routes))))
                await asyncio.sleep(0.1)
            return await asyncio.gather(*requests)

    pipe.send(asyncio.run(until_told()))


def cpu_seconds(server: subprocess.Popen) -> float:
    process = psutil.Process(server.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


async def rush(contest: Contest) -> bool:
    with contest.serving() as (http, server):
        reader, child_end = multiprocessing.Pipe()
        arguments = str(http.base_url), child_end
        multiprocessing.get_context("spawn").Process(target=read_ranking, args=arguments).start()
        reader.recv()
        start, idle = time.perf_counter(), cpu_seconds(server)
        statuses = await asyncio.gather(*(contest.submit(http, entrant) for entrant in range(ENTRANTS)))
        seconds, busy = time.perf_counter() - start, cpu_seconds(server) - idle
        reader.send("stop")
        waits = reader.recv()
        while (await http.get("/api/ranking")).json()["updating"]:
            await asyncio.sleep(0.2)
        ranked = time.perf_counter() - start - seconds
        counts = Counter(await contest.counts(http))
        burst = Counter(await asyncio.gather(*(contest.submit(http, ENTRANTS, str(n)) for n in range(20))))
    accepted = statuses.count(200)
    median, slow = np.percentile(waits, [50, 95])
    print(f"{accepted} of {ENTRANTS} acknowledged in {seconds:.1f} s; {counts[1]} are there once.")
    print(f"The server and its workers took {busy:.1f} CPU seconds.")
    print(f"{len(waits)} reads of the ranking: median {median:.0f} ms, 95% within {slow:.0f} ms.")
    print(f"The last rank ranges followed {ranked:.1f} s later.")
    print(f"Of 20 at once against a quota of 2, {burst[200]} were scored and {burst[429]} refused.")
    return (
        seconds < SECONDS and slow < MILLISECONDS and counts == {1: ENTRANTS} and burst == {200: 2, 429: 18}
    )


async def crash(contest: Contest) -> bool:
    with contest.serving() as (http, server):
        uploads = [asyncio.create_task(contest.submit(http, entrant)) for entrant in range(ENTRANTS)]
        for done, upload in enumerate(asyncio.as_completed(uploads), 1):
            await upload
            if done == ENTRANTS // 2:
                server.kill()
    acknowledged = {entrant for entrant, upload in enumerate(uploads) if upload.result() == 200}
    with contest.serving() as (http, _):
        kept = {entrant for entrant, count in enumerate(await contest.counts(http)) if count}
        await asyncio.gather(
            *(contest.submit(http, entrant) for entrant in set(range(ENTRANTS)) - acknowledged)
        )
        counts = Counter(await contest.counts(http))
    print(
        f"SIGKILL after {len(acknowledged)} were acknowledged: {len(acknowledged - kept)} of them are lost."
    )
    print(f"The others were sent again, and {counts[1]} of {ENTRANTS} are there once.")
    return acknowledged <= kept and counts == {1: ENTRANTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--database")
    parser.add_argument("--kill-database")
    parser.add_argument("--metric", default="accuracy")
    options = parser.parse_args()
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        passed = asyncio.run(rush(Contest(Path(scratch, "rush"), options.database, options.metric)))
        passed &= asyncio.run(crash(Contest(Path(scratch, "crash"), options.kill_database, options.metric)))
    raise SystemExit(int(not passed))


if __name__ == "__main__":
    main()
