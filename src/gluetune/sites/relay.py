"""The two apps that Flower runs. They pass letters on unread, and import no torch.

The shim names `server` and `client`, so neither can move without a new seal.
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

from gluetune.sites import post

server, client = ServerApp(), ClientApp()

_KEY = "letter"
_POLL_SECONDS = 0.5
# By code alone, since the wording of an error is the site's to choose.
_REASONS = {
    ErrorCode.MESSAGE_UNAVAILABLE: post.LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: post.LATE,
    ErrorCode.NODE_UNAVAILABLE: "it lost its connection",
    ErrorCode.INVALID_FAB: "it runs another version of gluetune",
}
_pushing = threading.Lock()


@server.main()
def _serve(grid: Grid, _: Context) -> None:
    """A thread for each letter, because a site that dies in mid-upload holds up whoever is reading it."""
    with post.listening(Path(os.environ[post.VARIABLE])) as listener:
        while True:
            if line := post.accept(listener, _POLL_SECONDS):
                threading.Thread(target=_carry, args=(grid, line), daemon=True).start()


def _carry(grid: Grid, line: "Connection") -> None:
    with line, suppress(OSError, EOFError):
        asked = post.question(line)
        try:
            reply = _deliver(grid, *asked)
        except Exception:  # Whatever a site's reply makes Flower raise.
            reply = "its reply could not be fetched"
        post.answer(line, reply)


def _deliver(grid: Grid, site: str, letter: bytes, seconds: float) -> bytes | str:
    nodes = [node.node_id for node in grid.get_nodes() if node.name == site]
    if not nodes:
        return post.ABSENT
    deadline = time.monotonic() + seconds
    with _pushing:
        sent = list(grid.push_messages([Message(_wrapped(letter), nodes[0], "train", ttl=seconds)]))
    if not any(sent):  # Flower raises nothing for a message that it turns down, and gives it no id.
        return "Flower would not carry its letter"
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for reply in grid.pull_messages(sent):
            if reply.metadata.reply_to_message_id in sent:
                return _REASONS.get(reply.error.code, post.FAILED) if reply.has_error() else _unwrapped(reply)
    return post.LATE


@client.train()
def _hand_over(message: Message, _: Context) -> Message:
    try:
        with post.dial(Path(os.environ[post.VARIABLE])) as line:
            line.send_bytes(_unwrapped(message))
            return Message(_wrapped(line.recv_bytes()), reply_to=message)
    except Exception:  # Flower would send the coordinator the exception's text.
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, post.FAILED), reply_to=message)


def _wrapped(letter: bytes) -> RecordDict:
    """As an array, which Flower sends in pieces, and stores once however many sites get it."""
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(letter),), "bytes", letter)})})


def _unwrapped(message: Message) -> bytes:
    return message.content.array_records[_KEY][_KEY].data
