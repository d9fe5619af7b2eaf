"""Folders, keys and the gate, with no Flower process."""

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
from gluetune.sites import flower, keys, post, serving, shim
from gluetune.sites.folders import Roster
from gluetune.sites.gate import KEY_HEADER, LARGEST_BODY, gate, key_header
from gluetune.sites.node import Node

KNOWN = {KEY_HEADER: key_header("a key")}


def through_gate(path, method="POST", behind=lambda _: httpx.Response(200, content=b"reply"), **request):
    """The gate's response, and the requests that got past it."""
    passed = []
    link = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda own: passed.append(own) or behind(own)), base_url="https://link"
    )

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gate({"A": "a key"}, link))) as http:
            return await http.request(method, f"https://gate{path}", **{"headers": KNOWN} | request)

    return asyncio.run(call()), passed


def test_a_sites_call_passes_with_flowers_headers_only():
    headers = KNOWN | {"flwr-signature": "signed", "x-forwarded-for": "127.0.0.1", "authorization": "Bearer"}
    response, (passed,) = through_gate("/v1/fleet/pull-messages?to=control", headers=headers, content=b"body")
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
        response, passed = through_gate(path, method)
        assert (response.status_code, passed) == (404, [])


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"headers": {}}, 401),
        ({"headers": {KEY_HEADER: key_header("another key")}}, 401),
        ({"content": bytes(LARGEST_BODY + 1)}, 413),
    ],
)
def test_strangers_and_huge_bodies_stop_at_the_gate(sent, status):
    response, passed = through_gate("/v1/fleet/push-object", **sent)
    assert (response.status_code, passed) == (status, [])


def test_a_site_is_told_to_try_again_while_the_link_is_down():
    def down(_):
        raise httpx.ConnectError("down")

    assert through_gate("/v1/fleet/get-run", behind=down)[0].status_code == 503


@contextmanager
def gate_alone(federation):
    roster, config = Roster.read(federation), serving._tls(federation)
    config.app = gate(roster.sites, httpx.AsyncClient())
    with serving._listener(roster, None) as listener, serving._running(uvicorn.Server(config), listener):
        yield


def test_a_site_knows_its_coordinator_and_learns_if_it_is_unknown(federation, tmp_path):
    other = sites.init(tmp_path / "other", sites=["A"], port=Roster.read(federation).port)
    (federation / "sites/B/site.key").write_bytes(keys.new_site_key())
    assert not Node(federation / "sites/A").knock()
    with gate_alone(federation):
        assert Node(federation / "sites/A").knock()
        with pytest.raises(UsageError, match="does not know the key"):
            Node(federation / "sites/B").knock()
        with pytest.raises(UsageError, match="lacks the certificate"):
            Node(other.sites["A"]).knock()


def test_a_site_learns_that_its_clock_is_outside_flowers_window(federation, monkeypatch):
    from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

    def knock(ahead):
        monkeypatch.setattr("gluetune.sites.gate.time", Mock(time=lambda: 1000))
        monkeypatch.setattr("gluetune.sites.node.time", Mock(time=lambda: 1000 + ahead))
        return Node(federation / "sites/A").knock()

    early, late = SYSTEM_TIME_TOLERANCE, -TIMESTAMP_TOLERANCE - SYSTEM_TIME_TOLERANCE
    with gate_alone(federation):
        assert knock(early - 1) and knock(late + 1)
        with pytest.raises(UsageError, match="clock is 5 s ahead of"):
            knock(early)
        with pytest.raises(UsageError, match="clock is 305 s behind"):
            knock(late)


@pytest.mark.parametrize("ids", [[], [""]])
def test_a_letter_that_flower_turns_down_is_not_waited_for(ids, monkeypatch):
    from gluetune.sites import relay

    monkeypatch.setattr(relay, "Message", Mock())
    nodes = [SimpleNamespace(name="A", node_id=7)]
    grid = SimpleNamespace(get_nodes=lambda: nodes, push_messages=lambda _: ids)
    assert relay._deliver(grid, "A", b"letter", 60) == "Flower would not carry its letter"


def test_flower_accepts_the_seal_for_the_shim_alone(federation, tmp_path):
    from flwr.superlink.servicer.control.control_handlers import _format_verification
    from flwr.supernode.start_client_internal import Fab, _verify_fab

    trusted = json.loads(Node(federation / "sites/A").flags(tmp_path)["trusted-entities"].read_text())
    with shim.offered() as hub, httpx.Client(trust_env=False) as http:
        offer = http.post(f"{hub}/hub/fetch-fab", json={}).json()
        bundle = http.get(offer["fab_url"]).content
    (vouching,) = offer["verifications"]
    other = shim.bundled({"pyproject.toml": shim.PROJECT.replace("relay:client", "relay:other")})
    resealed = vouching | shim.seal(other)._asdict()
    attempts = [(bundle, vouching), (other, vouching), (other, resealed)]
    verdicts = [_verify_fab(Fab("", own, _format_verification([by])), trusted) for own, by in attempts]
    assert verdicts == [True, False, False]


def test_flower_reports_to_nobody_whatever_the_user_has_set(monkeypatch, tmp_path):
    from flwr.supercore import telemetry

    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setenv("FLWR_INTERNAL_GRPC_CONTROL_API", "1")
    passed = flower.environment(tmp_path)
    assert (passed["FLWR_TELEMETRY_ENABLED"], passed["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
    assert "FLWR_INTERNAL_GRPC_CONTROL_API" not in passed
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"


def test_a_site_that_stalls_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(post, "_GRACE_SECONDS", 0)
    lines = []

    def relay():
        for _ in range(3):
            lines.append(line := post.accept(listener, 30))
            site, letter, _ = post.question(line)
            if site != "A":
                post.answer(line, letter * 2 if site == "B" else post.ABSENT)

    with flower.private_folder() as folder:
        with post.listening(path := folder / post.SOCKET) as listener:
            threading.Thread(target=relay).start()
            assert list(post.ask(path, "ABC", b"hi", 1)) == [post.LATE, b"hihi", post.ABSENT]
        assert list(post.ask(path, "A", b"hi", 1)) == [post.CUT_OFF]


def test_init_gives_each_site_its_own_secret_and_no_other(cli, tmp_path):
    status, made = cli(
        "federate", "init", tmp_path / "new", "--sites", "north, south", "--host", "fl.example.org"
    )
    assert (status, made["address"], list(made["sites"])) == (0, "fl.example.org:9443", ["north", "south"])
    south = tmp_path / "new/sites/south"
    assert sorted(own.name for own in south.iterdir()) == ["ca.crt", "site.json", "site.key"]
    assert Node(south).invitation.number == 1
    assert len(set(Roster.read(tmp_path / "new").sites.values())) == 2
    secrets = [own for own in tmp_path.rglob("*") if own.is_file() and b"PRIVATE KEY" in own.read_bytes()]
    assert [stat.S_IMODE(own.stat().st_mode) for own in secrets] == [0o600] * 3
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
    with socket.create_server(("127.0.0.1", Roster.read(federation).port)):
        assert cli("federate", "serve", federation)[1]["error"]["code"] == "cannot_listen"
    assert cli("federate", "serve", federation / "sites/A")[1]["error"]["code"] == "bad_folder"
