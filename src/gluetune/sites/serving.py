"""`federate serve`."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import uvicorn

from gluetune.errors import RunError, UsageError
from gluetune.messages import log
from gluetune.recipes.arguments import PathLike
from gluetune.sites import flower, folders, shim
from gluetune.sites.folders import Roster, Serving
from gluetune.sites.gate import gate
from gluetune.sites.link import Link

_WATCH_SECONDS = 1


def serve(folder: PathLike, *, listen: str | None = None) -> str:
    """Let the sites connect until interrupted, and return the address that they use.

    `listen` is the interface. By default that is all of them, unless the federation's host is loopback.
    """
    path = Path(folder).expanduser()
    roster = Roster.read(path)
    config = _tls(path.resolve())
    with flower.until_stopped(), ExitStack() as stack:
        stack.enter_context(folders.alone(path, "serve"))
        listener = stack.enter_context(_listener(roster, listen))
        workspace, hub = stack.enter_context(flower.private_folder()), stack.enter_context(shim.offered())
        link = stack.enter_context(closing(Link(path.resolve(), workspace, hub)))
        link.admit(roster.sites)
        link.keep_relaying()
        config.app = gate(roster.sites, httpx.AsyncClient(**link.connection))
        thread = stack.enter_context(_running(uvicorn.Server(config), listener))
        Serving(relay=link.relay, port=link.port).write(path)
        stack.callback((path / Serving.FILE).unlink, missing_ok=True)
        log.info("Serving %s at %s. Ctrl-C stops it.", ", ".join(roster.sites), roster.address)
        while thread.is_alive():
            time.sleep(_WATCH_SECONDS)
            link.keep_relaying()
        raise RunError("server_failed", "The sites' port has closed. The log, above, has the cause.")
    return roster.address


def _tls(folder: Path) -> uvicorn.Config:
    certificate, key = folder / folders.CERTIFICATE, folder / folders.SERVER_KEY
    try:
        ssl.create_default_context(cafile=folder / folders.AUTHORITY).load_cert_chain(certificate, key)
    except OSError:
        raise UsageError(
            "bad_folder", f"The certificates in {folder} are damaged or cannot be read. Restore them."
        ) from None
    return uvicorn.Config(
        "",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
        log_config=None,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=_WATCH_SECONDS,
    )


def _listener(roster: Roster, interface: str | None) -> socket.socket:
    if interface is None:
        interface = roster.host if roster.is_local else "::" if ":" in roster.host else "0.0.0.0"
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    try:
        return socket.create_server((interface, roster.port), family=family)
    except OSError as error:
        raise UsageError(
            "cannot_listen",
            f"Cannot listen on {interface}, port {roster.port}: {error.strerror}. Free it, or see --listen.",
        ) from None


@contextmanager
def _running(server: uvicorn.Server, listener: socket.socket) -> Iterator[threading.Thread]:
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
