"""Start Flower's programs so that they send no telemetry and never outlive the command that needs them."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from gluetune.sites.flower import OFFLINE_ENVIRONMENT, ipc

_LOG_TAIL_BYTES, _MAX_ERROR_LENGTH = 4000, 300


@contextmanager
def temporary_workspace() -> Iterator[Path]:
    """Yield a folder that only this user can enter, for Flower's home, its logs and the relay's socket."""
    with TemporaryDirectory(prefix="gluetune-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Leave the block quietly on Ctrl-C or SIGTERM, which are the normal ways to stop a server."""
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def free_port() -> int:
    """Return a TCP port that is now free on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(workspace: Path) -> dict[str, str]:
    """Return a Flower program's environment, without the user's `FLWR_` variables, since some open ports."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    no_proxy = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1,localhost"]))
    return {
        **kept,
        **OFFLINE_ENVIRONMENT,
        "FLWR_HOME": str(workspace / "flower"),
        ipc.SOCKET_VARIABLE: str(workspace / ipc.SOCKET_NAME),
        # Flower starts its further programs by name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), kept.get("PATH", os.defpath)]),
        "no_proxy": no_proxy,
    }


class Program:
    """A running Flower program, such as `flower-superlink`, whose output goes to a log in `workspace`."""

    def __init__(self, name: str, flags: Mapping[str, object], workspace: Path, **variables: str) -> None:
        self._log = workspace / f"{name}.log"
        arguments = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items()]
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gluetune.sites.flower.watchdog", name, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=workspace,
                env=environment(workspace) | variables,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def last_error(self) -> str:
        """Return the last error in the program's log, or else the end of that log, as one printable line."""
        with self._log.open("rb") as output:
            output.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
            tail = output.read().decode(errors="replace")
        _, found, error = tail.rpartition("ERROR")
        if not found:
            return ipc.one_line(tail[-_MAX_ERROR_LENGTH:])
        return ipc.one_line(error.removeprefix("\x1b[0m").lstrip(": ")[:_MAX_ERROR_LENGTH])

    def close(self, grace_seconds: float = 0) -> None:
        """Ask the program to stop, and after `grace_seconds` kill it and every process that it started."""
        descendants: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(self._process.pid).children(recursive=True) if self.alive else []
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        for process in (self._process, *descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
