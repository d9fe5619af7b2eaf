"""Pass messages over a Unix socket, between a `federate` command and the Flower app on its machine."""

import json
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Connection
from pathlib import Path

#: An app finds the socket through the environment, since Flower's configuration comes from the coordinator.
SOCKET_VARIABLE = "GLUETUNE_RELAY"
SOCKET_NAME = "relay"

# These are the reasons for which a site may give no reply.
ABSENT = "it is not connected"
FAILED = "it failed, and its own log has the cause"
LATE = "it did not answer in time"
NOT_SERVING = "`gluetune federate serve` is not running"
_GRACE_SECONDS = 2


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """Listen on a Unix socket at `path`, which must be in a folder that only this user can enter."""
    path.unlink(missing_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        yield listener


def accept(listener: socket.socket, timeout: float) -> "Connection | None":
    """Return the next connection, or None if none comes within `timeout` seconds."""
    listener.settimeout(timeout)
    try:
        caller, _ = listener.accept()
    except TimeoutError:
        return None
    return Connection(caller.detach())


def connect(path: Path) -> "Connection":
    """Open a connection to the Unix socket at `path`."""
    return Client(str(path), "AF_UNIX")


def is_listening(path: Path) -> bool:
    """Return whether a process accepts connections on the Unix socket at `path`."""
    try:
        connect(path).close()
    except OSError:
        return False
    return True


def broadcast(relay: Path, sites: Sequence[str], message: bytes, timeout: float) -> Iterator[bytes | str]:
    """Send `message` to all `sites` at once through the socket `relay`, and wait `timeout` seconds for them.

    Yields:
        For each site in turn, its reply as bytes, or a string that says why there is none.
    """
    with ExitStack() as stack:
        connections: list[Connection | None] = []
        for site in sites:
            try:
                connection = stack.enter_context(connect(relay))
                connection.send_bytes(json.dumps([site, timeout]).encode())
                connection.send_bytes(message)
                connections.append(connection)
            except OSError:
                connections.append(None)
        deadline = time.monotonic() + timeout + _GRACE_SECONDS
        for opened in connections:
            yield NOT_SERVING if opened is None else _receive_reply(opened, deadline)


def _receive_reply(connection: "Connection", deadline: float) -> bytes | str:
    try:
        if not connection.poll(max(0, deadline - time.monotonic())):
            return LATE
        return connection.recv_bytes().decode() or connection.recv_bytes()
    except (OSError, EOFError):
        return NOT_SERVING


def receive_request(connection: "Connection") -> tuple[str, bytes, float]:
    """Return the site, the message and the timeout that `broadcast` sent over `connection`."""
    site, timeout = json.loads(connection.recv_bytes())
    return site, connection.recv_bytes(), timeout


def send_reply(connection: "Connection", reply: bytes | str) -> None:
    """Send `broadcast` an empty frame and then a site's reply, or else the reason why there is none."""
    for frame in [reply.encode()] if isinstance(reply, str) else [b"", reply]:
        connection.send_bytes(frame)


def one_line(text: str, max_length: int = 400) -> str:
    """Return untrusted text as one short line, without characters that a terminal would act on."""
    return " ".join("".join(char if char.isprintable() else " " for char in text[:max_length]).split())
