"""A real Ray cluster of two nodes, which listens and speaks on loopback alone."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

# On Linux, Ray swaps 127.0.0.1 for the machine's outward address. With clusters switched off it does not,
# but then `ray start` will not add a node. So they are off for every process, and on for that one check.
# And the dashboard's process starts even when excluded, to ask DNS and cloud metadata addresses where it is.
_RAY = """
from unittest.mock import patch
from ray.scripts.scripts import main
patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True).start()
patch("ray._private.services.get_node_ip_address", return_value="127.0.0.1").start()
patch("ray._private.services.start_api_server", return_value=("", None)).start()
main()
"""
_OWN_PORTS = ("metrics-export", "dashboard-agent-grpc", "dashboard-agent-listen", "runtime-env-agent")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return found


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [root := psutil.Process(process.pid), *root.children(recursive=True)]
    return []


def kill(process):
    """With all that it started, and with no chance to tidy up."""
    for member in family(process) if process.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster:
    def __init__(self, home, stack):
        self._home, self._stack = home, stack
        self.port = _free_port()
        self.address = f"127.0.0.1:{self.port}"
        #: For a driver too.
        self.environment = {key: value for key, value in os.environ.items() if key != "GLUETUNE_DATA"} | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "HF_HUB_OFFLINE": "1",
        }
        self.nodes = {}

    def start(self, name, *arguments):
        (scratch := self.scratch(name)).mkdir()
        command = [sys.executable, "-c", _RAY, "start", "--block", "--node-ip-address=127.0.0.1", *arguments]
        command += ["--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--{service}-port={_free_port()}" for service in _OWN_PORTS]
        with (log := self._home / f"{name}.log").open("w") as output:
            environment = self.environment | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(command, env=environment, cwd=scratch, stdout=output, stderr=output)
        self.nodes[name] = node
        self._stack.callback(kill, node)
        until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()

    def add(self, name):
        self.start(name, f"--address={self.address}", "--num-cpus=1")

    def scratch(self, name):
        """The node's own folder for temporary files."""
        return self._home / name

    def outward_sockets(self):
        found = []
        for process in (member for node in self.nodes.values() for member in family(node)):
            with suppress(psutil.NoSuchProcess):
                for link in process.net_connections():
                    hosts = [
                        ip_address(end.ip.removeprefix("::ffff:")) for end in (link.laddr, link.raddr) if end
                    ]
                    found += [(process.name(), link)] * any(not host.is_loopback for host in hosts)
        return found


@contextmanager
def two_nodes():
    """The head trains nothing, so every run is on the node called `second`."""
    with ExitStack() as stack:
        # The paths of Ray's sockets must be short, which pytest's are not.
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        cluster = Cluster(Path(home), stack)
        ports = [f"--port={cluster.port}", f"--ray-client-server-port={_free_port()}"]
        cluster.start("head", "--head", "--include-dashboard=false", "--num-cpus=0", *ports)
        cluster.add("second")
        yield cluster
