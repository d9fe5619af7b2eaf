"""`federate serve`: run Flower's server behind a proxy, so that sites can connect to the coordinator."""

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
from gluetune.sites import folders
from gluetune.sites.flower.bundle import serving_bundle
from gluetune.sites.flower.programs import temporary_workspace, until_stopped
from gluetune.sites.flower.proxy import proxy_app
from gluetune.sites.flower.superlink import SuperLink
from gluetune.sites.folders import FederationConfig, ServerInfo

_POLL_SECONDS = 1


def serve(folder: PathLike, *, listen: str | None = None) -> str:
    """Let the sites connect, until interrupted.

    Args:
        folder: The federation's folder, which `init` made.
        listen: The network interface. By default all are used, unless the federation's host is loopback.

    Returns:
        The address that the sites used.
    """
    path = Path(folder).expanduser()
    federation = FederationConfig.read(path)
    config = _uvicorn_config(path.resolve())
    with until_stopped(), ExitStack() as stack:
        stack.enter_context(folders.exclusive_use(path, "serve"))
        listener = stack.enter_context(_listen(federation, listen))
        workspace, hub_url = stack.enter_context(temporary_workspace()), stack.enter_context(serving_bundle())
        superlink = stack.enter_context(closing(SuperLink(path.resolve(), workspace, hub_url)))
        superlink.register_sites(federation.sites)
        superlink.ensure_relay()
        config.app = proxy_app(federation.sites, httpx.AsyncClient(**superlink.httpx_options))
        thread = stack.enter_context(_in_thread(uvicorn.Server(config), listener))
        ServerInfo(relay=superlink.relay_socket, port=superlink.port).write(path)
        stack.callback((path / ServerInfo.FILE).unlink, missing_ok=True)
        log.info("Serving %s at %s. Ctrl-C stops it.", ", ".join(federation.sites), federation.address)
        while thread.is_alive():
            time.sleep(_POLL_SECONDS)
            superlink.ensure_relay()
        raise RunError("server_failed", "The sites' port has closed. The log, above, has the cause.")
    return federation.address


def _uvicorn_config(folder: Path) -> uvicorn.Config:
    """Return the proxy's TLS server settings, and refuse certificates that cannot be loaded."""
    certificate, key = folder / folders.SERVER_CERTIFICATE, folder / folders.SERVER_KEY
    try:
        ssl.create_default_context(cafile=folder / folders.CA_CERTIFICATE).load_cert_chain(certificate, key)
    except OSError:
        raise UsageError("bad_folder", f"{folder} has unreadable certificates. Restore them.") from None
    return uvicorn.Config(
        "",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
        log_config=None,
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=_POLL_SECONDS,
    )


def _listen(federation: FederationConfig, interface: str | None) -> socket.socket:
    """Open the port that the sites connect to."""
    if interface is None:
        all_interfaces = "::" if ":" in federation.host else "0.0.0.0"
        interface = federation.host if federation.is_local else all_interfaces
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    try:
        return socket.create_server((interface, federation.port), family=family)
    except OSError as error:
        problem = f"Cannot listen on {interface}, port {federation.port}: {error.strerror}."
        raise UsageError("cannot_listen", f"{problem} Free that port, or change --listen.") from None


@contextmanager
def _in_thread(server: uvicorn.Server, listener: socket.socket) -> Iterator[threading.Thread]:
    """Run `server` in a background thread during the block, and yield that thread."""
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
