"""Training on a Ray cluster. Its nodes share no disk with this machine, so files travel both ways."""

import logging
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from gluetune.errors import RunError, UsageError, needing_extra
from gluetune.files import replacing
from gluetune.messages import Notice
from gluetune.runs.folder import RunFolder
from gluetune.studies.inputs import needed, with_paths
from gluetune.studies.moving import moved, readdress
from gluetune.studies.orders import Order, Outcome
from gluetune.studies.worker import Worker

with needing_extra("ray", "--ray"):
    import ray

_RETRIES = 3
_KNOCK_SECONDS = 10
_MOST_CORES_PER_RUN = 4
_CHUNK_BYTES = 64 * 2**20

#: By each path that an order names and then by each of its files, the chunks in Ray's object store.
Parcels = dict[Path, dict[Path, list[Any]]]
#: A run's files, by their place in its folder.
Files = dict[str, bytes]


class Cluster:
    def __init__(self) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        self._gpus = int(sum(node.get("GPU", 0) for node in nodes))
        self._cores = min([_MOST_CORES_PER_RUN, *cores]) if cores else 1
        self.size = self._gpus or sum(own // self._cores for own in cores) or 1
        self._chunks: dict[Path, list[Any]] = {}
        self._pending: dict[Any, Order] = {}

    def submit(self, order: Order) -> None:
        parcels = {
            path: {file: self._stored(file) for file in files}
            for path, files in needed(order.tasks, order.settings).items()
        }
        on_gpu = self._gpus and order.settings.get("device") != "cpu"
        if on_gpu:  # Ray shows a run its own GPU alone, whatever its number.
            order = replace(order, settings=order.settings | {"device": "cuda"})
        resources: dict[str, Any] = {"num_gpus": 1} if on_gpu else {"num_cpus": self._cores}
        remote = ray.remote(max_retries=_RETRIES, **resources)(_perform_on_node)
        self._pending[remote.remote(order, parcels)] = order

    def wait(self) -> tuple[Order, Outcome]:
        (done,), _ = ray.wait(list(self._pending), num_returns=1)
        order = self._pending.pop(done)
        try:
            outcome, files = ray.get(done)
        except ray.exceptions.RayError as error:
            cause = _first_line(getattr(error, "cause", error))
            return order, Outcome(0.0, Notice("worker_lost", f"The cluster could not finish it: {cause}."))
        # A record comes after all else in its folder, so a run that says it is finished has all its files.
        for name in sorted(files, key=lambda name: (name.endswith("run.json"), -name.count("/"))):
            with replacing(order.out / name) as draft:
                draft.write_bytes(files[name])
        RunFolder(order.out).checkpoint.unlink(missing_ok=True)
        return order, outcome

    def _stored(self, file: Path) -> list[Any]:
        if file not in self._chunks:
            with file.open("rb") as stream:
                self._chunks[file] = [
                    ray.put(chunk) for chunk in iter(partial(stream.read, _CHUNK_BYTES), b"")
                ]
        return self._chunks[file]

    def cancel(self) -> None:
        for reference in self._pending:
            ray.cancel(reference, force=True)


@contextmanager
def on_cluster(address: str) -> Iterator[Cluster]:
    """A connection that the caller has already made is used, and left open."""
    ours = not ray.is_initialized()
    try:
        if ours:
            _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(
            "no_cluster",
            f"--ray {address} cannot be joined: {_first_line(error)}. "
            "Give the HOST:PORT that `ray start --head` printed, and its token if it has one.",
        ) from None
    cluster = Cluster()
    try:
        with redirect_stdout(sys.stderr):  # Ray tells of a lost node where the result belongs.
            yield cluster
    except ray.exceptions.RayError as error:  # Such as an object store with no room for a run's files.
        raise RunError(
            "cluster_failed",
            f"The cluster failed: {_first_line(error)}. Finished runs are kept, so start the study again.",
        ) from None
    finally:
        cluster.cancel()
        if ours:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray would keep trying a wrong address for minutes."""
    if match := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address):
        socket.create_connection((match[1], int(match[2])), _KNOCK_SECONDS).close()


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _perform_on_node(order: Order, parcels: Parcels) -> tuple[Outcome, Files]:
    with tempfile.TemporaryDirectory(prefix="gluetune-") as name:
        scratch = Path(name).resolve()
        # Each keeps its own name, which is that of a task.
        here = {path: scratch / str(number) / path.name for number, path in enumerate(parcels)}
        for path, files in parcels.items():
            for file, chunks in files.items():
                _receive(here[path] / file.relative_to(path), chunks)
            readdress(here[path], here)
        out = scratch / "run"
        tasks, settings = with_paths([order.tasks, order.settings], here.__getitem__)
        worker = _worker(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("OMP_NUM_THREADS"))
        outcome = worker.run(replace(order, tasks=tasks, settings=settings, out=out))
        home = {there: path for path, there in here.items()} | {out: order.out}
        readdress(out, home)
        if error := outcome.error:
            outcome = outcome._replace(error=replace(error, message=moved(error.message, home)))
        useless = ("*.safetensors",) if error or order.pilot else ()
        return outcome, {
            file.relative_to(out).as_posix(): file.read_bytes()
            for file in out.rglob("*")
            if file.is_file() and not any(map(file.match, (".*", *useless)))
        }


@cache
def _worker(*_environment: str | None) -> Worker:
    """Ray reuses its processes, and may give each task other devices."""
    return Worker()


def _receive(file: Path, chunks: list[Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.writelines(map(ray.get, chunks))
