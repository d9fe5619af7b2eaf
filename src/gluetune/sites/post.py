"""Passing letters, which are plain bytes, between a command and the Flower app on the same machine."""

import json
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Connection
from pathlib import Path

#: Tells an app where the socket is. Whatever Flower itself hands to an app comes from the coordinator.
VARIABLE = "GLUETUNE_RELAY"
SOCKET = "relay"

ABSENT = "it is not connected"
FAILED = "it failed, and its own log has the cause"
LATE = "it did not answer in time"
CUT_OFF = "`gluetune federate serve` is not running"
_GRACE_SECONDS = 2


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """`path` must be in a folder that only this user can enter."""
    path.unlink(missing_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        yield listener


def accept(listener: socket.socket, seconds: float) -> "Connection | None":
    listener.settimeout(seconds)
    try:
        caller, _ = listener.accept()
    except TimeoutError:
        return None
    return Connection(caller.detach())


def dial(path: Path) -> "Connection":
    return Client(str(path), "AF_UNIX")


def is_open(path: Path) -> bool:
    try:
        dial(path).close()
    except OSError:
        return False
    return True


def ask(relay: Path, sites: Sequence[str], letter: bytes, seconds: float) -> Iterator[bytes | str]:
    """Send `letter` to all `sites` at once. In their order, each one's reply or why there is none."""
    with ExitStack() as stack:
        lines: list[Connection | None] = []
        for site in sites:
            try:
                line = stack.enter_context(dial(relay))
                line.send_bytes(json.dumps([site, seconds]).encode())
                line.send_bytes(letter)
                lines.append(line)
            except OSError:
                lines.append(None)
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        for own in lines:
            yield CUT_OFF if own is None else _reply(own, deadline)


def _reply(line: "Connection", deadline: float) -> bytes | str:
    try:
        if not line.poll(max(0, deadline - time.monotonic())):
            return LATE
        return line.recv_bytes().decode() or line.recv_bytes()
    except (OSError, EOFError):
        return CUT_OFF


def question(line: "Connection") -> tuple[str, bytes, float]:
    """The site, the letter and the seconds that `ask` gave."""
    site, seconds = json.loads(line.recv_bytes())
    return site, line.recv_bytes(), seconds


def answer(line: "Connection", reply: bytes | str) -> None:
    for frame in [reply.encode()] if isinstance(reply, str) else [b"", reply]:
        line.send_bytes(frame)


def printable(text: object, most: int = 400) -> str:
    """Words that may be another party's, on one line, with nothing that a terminal would act on."""
    return " ".join("".join(own if own.isprintable() else " " for own in str(text)[:most]).split())
