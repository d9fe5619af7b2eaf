"""Folders, keys and the proxy, with no Flower process."""

import asyncio
import json
import socket
import stat
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
import uvicorn

from gluetune import UsageError, sites
from gluetune.sites import keys
from gluetune.sites.commands import serve
from gluetune.sites.flower import bundle, ipc, programs
from gluetune.sites.flower.proxy import KEY_HEADER, MAX_BODY_BYTES, key_header, proxy_app
from gluetune.sites.flower.supernode import SuperNode
from gluetune.sites.folders import FederationConfig

KNOWN = {KEY_HEADER: key_header("a key")}


def through_proxy(path, method="POST", behind=lambda _: httpx.Response(200, content=b"reply"), **request):
    """The proxy's response, and the requests that got past it."""
    passed = []
    link = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda sent: passed.append(sent) or behind(sent)),
        base_url="https://link",
    )

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(proxy_app({"A": "a key"}, link))) as http:
            return await http.request(method, f"https://proxy{path}", **{"headers": KNOWN} | request)

    return asyncio.run(call()), passed


def test_a_sites_call_passes_with_flowers_headers_only():
    headers = KNOWN | {"flwr-signature": "signed", "x-forwarded-for": "127.0.0.1", "authorization": "Bearer"}
    response, (passed,) = through_proxy(
        "/v1/fleet/pull-messages?to=control", headers=headers, content=b"body"
    )
    assert (response.content, passed.content) == (b"reply", b"body")
    assert passed.url == "https://link/v1/fleet/pull-messages"
    assert headers.keys() & passed.headers.keys() == {KEY_HEADER, "flwr-signature"}


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/get-run%2f..%2f..%2fcontrol%2fstart-run",
        "/v1/fleet/get-run/",
        "/docs",
    ],
)
def test_nothing_else_passes_even_with_a_sites_key(path):
    for method in ("POST", "GET"):
        response, passed = through_proxy(path, method)
        assert (response.status_code, passed) == (404, [])


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"headers": {}}, 401),
        ({"headers": {KEY_HEADER: key_header("another key")}}, 401),
        ({"content": bytes(MAX_BODY_BYTES + 1)}, 413),
    ],
)
def test_strangers_and_huge_bodies_stop_at_the_proxy(sent, status):
    response, passed = through_proxy("/v1/fleet/push-object", **sent)
    assert (response.status_code, passed) == (status, [])


def test_a_site_is_told_to_try_again_while_the_link_is_down():
    def down(_):
        raise httpx.ConnectError("down")

    assert through_proxy("/v1/fleet/get-run", behind=down)[0].status_code == 503


@contextmanager
def proxy_alone(federation):
    settings, config = FederationConfig.read(federation), serve._uvicorn_config(federation)
    config.app = proxy_app(settings.sites, httpx.AsyncClient())
    with serve._listen(settings, None) as listener, serve._in_thread(uvicorn.Server(config), listener):
        yield


def test_a_site_knows_its_coordinator_and_learns_if_it_is_unknown(federation, tmp_path):
    other = sites.init(tmp_path / "other", sites=["A"], port=FederationConfig.read(federation).port)
    (federation / "sites/B/site.key").write_bytes(keys.new_site_key())
    assert not SuperNode(federation / "sites/A").ping()
    with proxy_alone(federation):
        assert SuperNode(federation / "sites/A").ping()
        with pytest.raises(UsageError, match="does not know the key"):
            SuperNode(federation / "sites/B").ping()
        with pytest.raises(UsageError, match="lacks the certificate"):
            SuperNode(other.sites["A"]).ping()


def test_a_site_learns_that_its_clock_is_outside_flowers_window(federation, monkeypatch):
    from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

    def ping(ahead):
        monkeypatch.setattr("gluetune.sites.flower.proxy.time", Mock(time=lambda: 1000))
        monkeypatch.setattr("gluetune.sites.flower.supernode.time", Mock(time=lambda: 1000 + ahead))
        return SuperNode(federation / "sites/A").ping()

    early, late = SYSTEM_TIME_TOLERANCE, -TIMESTAMP_TOLERANCE - SYSTEM_TIME_TOLERANCE
    with proxy_alone(federation):
        assert ping(early - 1) and ping(late + 1)
        with pytest.raises(UsageError, match="clock is 5 s ahead of"):
            ping(early)
        with pytest.raises(UsageError, match="clock is 305 s behind"):
            ping(late)


@pytest.mark.parametrize("ids", [[], [""]])
def test_a_message_that_flower_turns_down_is_not_waited_for(ids, monkeypatch):
    from gluetune.sites import relay

    monkeypatch.setattr(relay, "Message", Mock())
    nodes = [SimpleNamespace(name="A", node_id=7)]
    grid = SimpleNamespace(get_nodes=lambda: nodes, push_messages=lambda _: ids)
    assert relay._deliver(grid, "A", b"message", 60) == "Flower would not send it the message"


def test_flower_accepts_the_signature_for_its_bundle_alone(federation, tmp_path):
    from flwr.superlink.servicer.control.control_handlers import _format_verification
    from flwr.supernode.start_client_internal import Fab, _verify_fab

    trusted = json.loads(SuperNode(federation / "sites/A").flags(tmp_path)["trusted-entities"].read_text())
    with bundle.serving_bundle() as hub, httpx.Client(trust_env=False) as http:
        offer = http.post(f"{hub}/hub/fetch-fab", json={}).json()
        content = http.get(offer["fab_url"]).content
    (verification,) = offer["verifications"]
    other = bundle.build_bundle({"pyproject.toml": bundle.PROJECT.replace("relay:client", "relay:other")})
    resigned = verification | bundle.sign(other)._asdict()
    attempts = [(content, verification), (other, verification), (other, resigned)]
    verdicts = [_verify_fab(Fab("", fab, _format_verification([by])), trusted) for fab, by in attempts]
    assert verdicts == [True, False, False]


def test_flower_reports_to_nobody_whatever_the_user_has_set(monkeypatch, tmp_path):
    from flwr.supercore import telemetry

    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setenv("FLWR_INTERNAL_GRPC_CONTROL_API", "1")
    passed = programs.environment(tmp_path)
    assert (passed["FLWR_TELEMETRY_ENABLED"], passed["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
    assert "FLWR_INTERNAL_GRPC_CONTROL_API" not in passed
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"


def test_a_site_that_stalls_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(ipc, "_GRACE_SECONDS", 0)
    lines = []

    def relay():
        for _ in range(3):
            lines.append(line := ipc.accept(listener, 30))
            site, message, _ = ipc.receive_request(line)
            if site != "A":
                ipc.send_reply(line, message * 2 if site == "B" else ipc.ABSENT)

    with programs.temporary_workspace() as folder:
        with ipc.listening(path := folder / ipc.SOCKET_NAME) as listener:
            threading.Thread(target=relay).start()
            assert list(ipc.broadcast(path, "ABC", b"hi", 1)) == [ipc.LATE, b"hihi", ipc.ABSENT]
        assert list(ipc.broadcast(path, "A", b"hi", 1)) == [ipc.NOT_SERVING]


def test_init_gives_each_site_its_own_secret_and_no_other(cli, tmp_path):
    status, made = cli(
        "federate", "init", tmp_path / "new", "--sites", "north, south", "--host", "fl.example.org"
    )
    assert (status, made["address"], list(made["sites"])) == (0, "fl.example.org:9443", ["north", "south"])
    south = tmp_path / "new/sites/south"
    assert sorted(file.name for file in south.iterdir()) == ["ca.crt", "site.json", "site.key"]
    assert SuperNode(south).config.number == 1
    assert len(set(FederationConfig.read(tmp_path / "new").sites.values())) == 2
    secrets = [file for file in tmp_path.rglob("*") if file.is_file() and b"PRIVATE KEY" in file.read_bytes()]
    assert [stat.S_IMODE(file.stat().st_mode) for file in secrets] == [0o600] * 3
    assert cli("federate", "init", tmp_path / "new", "--sites", "A")[1]["error"]["code"] == "folder_exists"


@pytest.mark.parametrize(
    "options",
    [
        {"sites": " ,"},
        {"sites": "A,a"},
        {"sites": "../A"},
        {"host": "0.0.0.0"},
        {"host": "https://example.org"},
        {"host": "example.org:443"},
        {"port": 0},
    ],
)
def test_init_refuses_what_cannot_work_and_writes_nothing(tmp_path, options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        sites.init(tmp_path / "new", **{"sites": "A"} | options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "content", "code"),
    [
        ("site.json", '{"format": 2}', "newer_format"),
        ("site.json", "[", "bad_folder"),
        ("site.key", "", "bad_folder"),
        ("ca.crt", "none", "bad_folder"),
        ("pyproject.toml", "", "bad_folder"),
    ],
)
def test_join_names_what_is_wrong_with_its_folder(cli, federation, reviews, file, content, code):
    (federation / "sites/A" / file).write_text(content)
    status, output = cli("federate", "join", federation / "sites/A", reviews)
    assert (status, output["error"]["code"]) == (2, code)
    assert file in output["error"]["message"]


def test_serve_names_a_port_that_is_taken_and_a_folder_that_is_a_sites(cli, federation):
    with socket.create_server(("127.0.0.1", FederationConfig.read(federation).port)):
        assert cli("federate", "serve", federation)[1]["error"]["code"] == "cannot_listen"
    assert cli("federate", "serve", federation / "sites/A")[1]["error"]["code"] == "bad_folder"
