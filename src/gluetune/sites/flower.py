"""Starting Flower's programs so that they report to nobody and never outlive the command that needs them.

Import this before anything of Flower's, which reads its switches as it loads.
"""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from gluetune.sites import post

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
os.environ.update(SWITCHES)
if find_spec("flwr") is None:
    raise ModuleNotFoundError(name="flwr")

_LAST_BYTES, _LAST_WORDS = 4000, 300


@contextmanager
def private_folder() -> Iterator[Path]:
    """For Flower's home and the relay's socket. Nothing in it lasts from one start to the next."""
    with TemporaryDirectory(prefix="gluetune-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C and SIGTERM are how a server ends, so either leaves the block quietly."""
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(workspace: Path) -> dict[str, str]:
    """None of the user's own Flower settings pass, since some would open further ports."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1,localhost"]))
    return {
        **kept,
        **SWITCHES,
        "FLWR_HOME": str(workspace / "flower"),
        post.VARIABLE: str(workspace / post.SOCKET),
        # Flower starts its further programs by name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), kept.get("PATH", os.defpath)]),
        "no_proxy": direct,
    }


class Program:
    """One of Flower's, with its output in `workspace`."""

    def __init__(
        self,
        name: str,
        flags: Mapping[str, object],
        workspace: Path,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self._log = workspace / f"{name}.log"
        arguments = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items()]
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gluetune.sites.lifeline", name, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=workspace,
                env=environment(workspace) | dict(settings or {}),
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        with self._log.open("rb") as output:
            output.seek(max(0, self._log.stat().st_size - _LAST_BYTES))
            tail = output.read().decode(errors="replace")
        _, marked, error = tail.rpartition("ERROR")
        words = error.removeprefix("\x1b[0m").lstrip(": ")[:_LAST_WORDS] if marked else tail[-_LAST_WORDS:]
        return post.printable(words)

    def close(self, patience: float = 0) -> None:
        """After `patience` seconds to take its leave, it is killed with all that it started."""
        family: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self._process.pid).children(recursive=True) if self.alive else []
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        for member in (self._process, *family):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.wait()
