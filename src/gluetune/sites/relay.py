"""The ServerApp and the ClientApp that Flower runs. They forward messages unread, and import no torch.

The signed bundle in `flower/bundle.py` names `server` and `client` by this path, so neither can move.
"""

import os
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from gluetune.sites.flower import ipc

server, client = ServerApp(), ClientApp()

_KEY = "letter"
_POLL_SECONDS = 0.5
# Only an error's code is used, because its text comes from the site and cannot be trusted.
_REASONS = {
    ErrorCode.MESSAGE_UNAVAILABLE: ipc.LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: ipc.LATE,
    ErrorCode.NODE_UNAVAILABLE: "it lost its connection",
    ErrorCode.INVALID_FAB: "it runs another version of gluetune",
}
_push_lock = threading.Lock()


@server.main()
def _serve(grid: Grid, _: Context) -> None:
    """Forward each message from `federate run` to its site.

    Each gets a thread, because a site that dies in the middle of an upload blocks whoever is reading it.
    """
    with ipc.listening(Path(os.environ[ipc.SOCKET_VARIABLE])) as listener:
        while True:
            if connection := ipc.accept(listener, _POLL_SECONDS):
                threading.Thread(target=_handle, args=(grid, connection), daemon=True).start()


def _handle(grid: Grid, connection: "Connection") -> None:
    with connection, suppress(OSError, EOFError):
        request = ipc.receive_request(connection)
        try:
            reply = _deliver(grid, *request)
        except Exception:  # A site's reply can make Flower raise anything.
            reply = "its reply could not be fetched"
        ipc.send_reply(connection, reply)


def _deliver(grid: Grid, site: str, payload: bytes, timeout: float) -> bytes | str:
    """Send `payload` to `site` through Flower, and return its reply or the reason why there is none."""
    nodes = [node.node_id for node in grid.get_nodes() if node.name == site]
    if not nodes:
        return ipc.ABSENT
    deadline = time.monotonic() + timeout
    with _push_lock:
        sent = list(grid.push_messages([Message(_wrap(payload), nodes[0], "train", ttl=timeout)]))
    if not any(sent):  # Flower raises nothing for a message that it turns down, and gives it no id.
        return "Flower would not send it the message"
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for reply in grid.pull_messages(sent):
            if reply.metadata.reply_to_message_id in sent:
                return _REASONS.get(reply.error.code, ipc.FAILED) if reply.has_error() else _unwrap(reply)
    return ipc.LATE


@client.train()
def _forward_to_site(message: Message, _: Context) -> Message:
    """Pass a message to `federate join` on this machine, and return its reply."""
    try:
        with ipc.connect(Path(os.environ[ipc.SOCKET_VARIABLE])) as connection:
            connection.send_bytes(_unwrap(message))
            return Message(_wrap(connection.recv_bytes()), reply_to=message)
    except Exception:  # Flower would send the coordinator the exception's text.
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ipc.FAILED), reply_to=message)


def _wrap(payload: bytes) -> RecordDict:
    """Wrap bytes as an array, which Flower sends in chunks and stores once however many sites get it."""
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(payload),), "bytes", payload)})})


def _unwrap(message: Message) -> bytes:
    return message.content.array_records[_KEY][_KEY].data
