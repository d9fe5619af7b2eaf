"""The coordinator's SuperLink, and the operator's calls that set it up."""

import ssl
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx

from gluetune.errors import RunError
from gluetune.sites import flower, folders, post, shim
from gluetune.sites.keys import LOOPBACK

_START_SECONDS, _CALL_SECONDS, _POLL_SECONDS = 180, 60, 0.2


class Link:
    """It keeps its state in memory, so that the folder alone says which sites belong."""

    def __init__(self, folder: Path, workspace: Path, hub: str) -> None:
        self.port, self.relay = flower.free_port(), workspace / post.SOCKET
        #: For an httpx client.
        self.connection: dict[str, Any] = {
            "base_url": f"https://{LOOPBACK}:{self.port}",
            "verify": ssl.create_default_context(cafile=folder / folders.AUTHORITY),
            "timeout": _CALL_SECONDS,
            "trust_env": False,
        }
        flags = {
            "host": LOOPBACK,
            "port": self.port,
            "ssl-ca-certfile": folder / folders.AUTHORITY,
            "ssl-certfile": folder / folders.CERTIFICATE,
            "ssl-keyfile": folder / folders.SERVER_KEY,
            "enable-supernode-auth": True,
            "disable-runtime-dependency-installation": True,
        }
        settings = {"FLWR_SUPERGRID_API_URL": hub, "FLWR_LOG_LEVEL": "WARNING"}
        self._program = flower.Program("flower-superlink", flags, workspace, settings)

    def admit(self, sites: Mapping[str, str]) -> None:
        from flwr.proto.control_pb2 import RegisterNodeRequest

        self._wait_until(self._answers)
        for name, key in sites.items():
            self._call("register-node", RegisterNodeRequest(public_key=key.encode(), name=name))

    def keep_relaying(self) -> None:
        """Start the shim, unless it is running. Flower ends it if, say, this machine sleeps."""
        from flwr.proto.control_pb2 import StartRunRequest

        if not post.is_open(self.relay):
            self._call("start-run", StartRunRequest(app_spec=shim.APP))
        self._wait_until(lambda: post.is_open(self.relay))

    def close(self) -> None:
        self._program.close()

    def _answers(self) -> bool:
        try:
            with httpx.Client(**self.connection) as http:
                http.get("/")
        except httpx.TransportError:
            return False
        return True

    def _call(self, name: str, request: Any) -> None:
        try:
            with httpx.Client(**self.connection, headers={"content-type": "application/protobuf"}) as http:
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
        return RunError("server_failed", f"Flower's SuperLink failed: {self._program.last_words()}")
