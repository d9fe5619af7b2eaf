"""A real SuperLink and SuperNodes on loopback. Every message starts a process, so the rounds are few."""

import json
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

import gluetune
from gluetune import sites
from gluetune.sites import keys
from gluetune.sites.flower import bundle, ipc
from gluetune.sites.flower.proxy import KEY_HEADER, key_header
from gluetune.sites.folders import FederationConfig, ServerInfo
from gluetune.sites.remote_clients import RemoteClients
from tests.support.boards import wait_for
from tests.support.ray_cluster import family, kill
from tests.support.runs import assert_same_weights
from tests.support.sites import CLASSES, OPTIONS, ROWS, dealt, write_rows

pytestmark = pytest.mark.slow

_PROTOBUF = {"content-type": "application/protobuf"}
_UNSIGNED = """
import json
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()

@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in grid.get_node_ids()])
    codes = [reply.error.code if reply.has_error() else "ran" for reply in replies]
    Path({outcome!r}).write_text(json.dumps(codes))
"""


class Deployment(ExitStack):
    def __init__(self, federation, model):
        super().__init__()
        self.federation, self.model, self.processes = federation, model, {}

    def start(self, name, *arguments):
        command = [sys.executable, "-m", "gluetune", "federate", *map(str, arguments), "--json"]
        with (self.federation.parent / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        self.callback(kill, self.processes[name])

    def join(self, name):
        rows = write_rows(self.federation.parent / f"{name}.jsonl", dealt()[name])
        self.start(
            name, "join", self.federation / "sites" / name, rows, "--model", self.model, "--device", "cpu"
        )

    def hears(self, news, times=1):
        wait_for(lambda: (self.federation.parent / "serve.log").read_text().count(news) >= times, 300)

    def post(self, port, path, **request):
        trust = ssl.create_default_context(cafile=self.federation / "ca.crt")
        return httpx.post(
            f"https://127.0.0.1:{port}{path}", verify=trust, trust_env=False, timeout=60, **request
        )


def test_three_sites_train_while_all_else_is_refused(federation, tiny, tmp_path, cli, monkeypatch):
    from flwr.common.constant import ErrorCode
    from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
    from flwr.proto.fab_pb2 import Fab
    from flwr.proto.fleet_pb2 import ActivateNodeRequest

    config, options = FederationConfig.read(federation), OPTIONS | {"model": tiny("bert"), "classes": CLASSES}
    with Deployment(federation, tiny("bert")) as deployment:
        deployment.start("serve", "serve", federation)
        for name in "ABC":
            deployment.join(name)
        deployment.hears("has joined", 3)

        stranger = shutil.copytree(federation / "sites/A", tmp_path / "D")
        (stranger / "site.key").write_bytes(keys.new_site_key())
        status, output = cli("federate", "join", stranger, tmp_path / "A.jsonl")
        assert (status, output["error"]["code"]) == (2, "unknown_site")

        outcome = tmp_path / "outcome.json"
        project = bundle.PROJECT.replace("gluetune.sites.relay", "unsigned")
        content = bundle.build_bundle(
            {"pyproject.toml": project, "unsigned.py": _UNSIGNED.format(outcome=str(outcome))}
        )
        start_run = StartRunRequest(fab=Fab(content=content)).SerializeToString()
        register = RegisterNodeRequest(public_key=keys.public_key(stranger / "site.key").encode())
        as_a_site = _PROTOBUF | {KEY_HEADER: key_header(config.sites["A"])}
        for path, content, expected in [
            ("/v1/control/start-run", start_run, 404),
            ("/v1/control/register-node", register.SerializeToString(), 404),
            # A site's public key, without its signature.
            ("/v1/fleet/activate-node", ActivateNodeRequest().SerializeToString(), 401),
        ]:
            assert (
                deployment.post(config.port, path, content=content, headers=as_a_site).status_code == expected
            )

        # The coordinator itself can start other code, and no site runs it.
        operators = ServerInfo.read(federation).port
        deployment.post(
            operators, "/v1/control/start-run", content=start_run, headers=_PROTOBUF
        ).raise_for_status()
        simulated = gluetune.train(
            ROWS, simulate_clients=3, rounds=2, validation=0, out=tmp_path / "one", **options
        )
        refusals = wait_for(lambda: outcome.exists() and outcome.read_text(), 300)
        assert json.loads(refusals) == [ErrorCode.INVALID_FAB] * 3

        assert_same_weights(sites.run(federation, rounds=2, out=tmp_path / "real", **options), simulated)

        wait, started = ipc._receive_reply, family(deployment.processes["B"])

        def kill_b_once_its_message_is_on_the_way(*given):
            monkeypatch.setattr(ipc, "_receive_reply", wait)
            deployment.processes["B"].kill()
            deployment.hears("B has left")
            deployment.join("B")
            return wait(*given)

        def exchange(clients, model, round, *rest, usual=RemoteClients.exchange):
            if round == 0:
                monkeypatch.setattr(ipc, "_receive_reply", kill_b_once_its_message_is_on_the_way)
            else:
                deployment.hears("B has joined", 2)
            return usual(clients, model, round, *rest)

        monkeypatch.setattr(RemoteClients, "exchange", exchange)
        survived = sites.run(federation, rounds=2, out=tmp_path / "survived", **options)
        assert [(client.rounds, client.failures) for client in survived.federation.clients] == [
            (2, 0),
            (2, 1),
            (2, 0),
        ]

        started += [member for process in deployment.processes.values() for member in family(process)]
        printed = {}
        for group in ("ABC", ["serve"]):
            for name in group:
                deployment.processes[name].terminate()
            printed |= {
                name: json.loads(deployment.processes[name].communicate(timeout=120)[0]) for name in group
            }
        assert [process.returncode for process in deployment.processes.values()] == [0] * 4
        assert [printed[name]["rounds"] for name in "ABC"] == [4, 1, 4]
        wait_for(lambda: not any(map(_lives, started)), 60)


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
