"""Start and control Flower's server, the SuperLink, at the coordinator."""

import ssl
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest

from gluetune.errors import RunError
from gluetune.sites import folders
from gluetune.sites.flower import bundle, ipc
from gluetune.sites.flower.programs import Program, free_port
from gluetune.sites.keys import LOOPBACK

_START_SECONDS, _CALL_SECONDS, _POLL_SECONDS = 180, 60, 0.2


class SuperLink:
    """A SuperLink process on loopback.

    It keeps its state in memory, so that the federation's folder alone says which sites belong.

    Args:
        folder: The federation's folder, which has the TLS certificates.
        workspace: A private folder for Flower's files and the relay's socket.
        hub_url: The address from which the SuperLink fetches the signed app bundle.
    """

    def __init__(self, folder: Path, workspace: Path, hub_url: str) -> None:
        self.port, self.relay_socket = free_port(), workspace / ipc.SOCKET_NAME
        self.httpx_options: dict[str, Any] = {
            "base_url": f"https://{LOOPBACK}:{self.port}",
            "verify": ssl.create_default_context(cafile=folder / folders.CA_CERTIFICATE),
            "timeout": _CALL_SECONDS,
            "trust_env": False,
        }
        flags = {
            "host": LOOPBACK,
            "port": self.port,
            "ssl-ca-certfile": folder / folders.CA_CERTIFICATE,
            "ssl-certfile": folder / folders.SERVER_CERTIFICATE,
            "ssl-keyfile": folder / folders.SERVER_KEY,
            "enable-supernode-auth": True,
            "disable-runtime-dependency-installation": True,
        }
        variables = {"FLWR_SUPERGRID_API_URL": hub_url, "FLWR_LOG_LEVEL": "WARNING"}
        self._program = Program("flower-superlink", flags, workspace, **variables)

    def register_sites(self, public_keys: Mapping[str, str]) -> None:
        """Wait for the SuperLink to start, and tell it each site's name and public key."""
        self._wait_until(self._is_up)
        for name, key in public_keys.items():
            self._call("register-node", RegisterNodeRequest(public_key=key.encode(), name=name))

    def ensure_relay(self) -> None:
        """Start the relay app unless it is running. Flower ends it if, for example, this machine sleeps."""
        if not ipc.is_listening(self.relay_socket):
            self._call("start-run", StartRunRequest(app_spec=bundle.APP))
        self._wait_until(lambda: ipc.is_listening(self.relay_socket))

    def close(self) -> None:
        self._program.close()

    def _is_up(self) -> bool:
        try:
            with httpx.Client(**self.httpx_options) as http:
                http.get("/")
        except httpx.TransportError:
            return False
        return True

    def _call(self, name: str, request: Any) -> None:
        """Send a protobuf `request` to the SuperLink's control API."""
        try:
            with httpx.Client(**self.httpx_options, headers={"content-type": "application/protobuf"}) as http:
                http.post(f"/v1/control/{name}", content=request.SerializeToString()).raise_for_status()
        except httpx.HTTPError as error:
            raise self._failure() from error

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._program.alive and time.monotonic() < deadline:
            if ready():
                return
            time.sleep(_POLL_SECONDS)
        raise self._failure()

    def _failure(self) -> RunError:
        return RunError("server_failed", f"Flower's SuperLink failed: {self._program.last_error()}")
