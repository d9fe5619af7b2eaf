"""`federate run` against real `SiteClient`s in this process."""

import os
import signal

import pytest
import torch

import gluetune
from gluetune import RunError, UsageError, sites
from gluetune.errors import Interrupted
from gluetune.sites import messages
from gluetune.sites.messages import Reply, Request
from tests.support.runs import assert_same_weights, record
from tests.support.sites import CLASSES, OPTIONS, ROWS, connected, dealt, make_site, write_rows
from tests.support.tiny import UNSEEN


@pytest.fixture
def joined(tiny, home, monkeypatch):
    """`joined(**policy)` connects all three sites, and returns their answering functions by name."""
    with connected({}) as answering:

        def join(held=None, **policy):
            for name, rows in (held or dealt()).items():
                monkeypatch.setenv("GLUETUNE_HOME", str(home / name))  # Each has its own machine.
                answering[name] = make_site(rows, tiny("bert"), number="ABC".index(name), **policy).answer
            return answering

        yield join


@pytest.fixture
def run(federation, tiny, tmp_path):
    usual = OPTIONS | {"model": tiny("bert"), "rounds": 3, "classes": CLASSES, "wait": 0}
    return lambda out="run", **options: sites.run(federation, out=tmp_path / out, **usual | options)


def during(answering, name, round, instead):
    """In that round, the site's reply is what `instead` makes of it."""
    usual = answering[name]

    def answer(message):
        reply = usual(message)
        return instead(reply) if messages.decode_header(Request, message).round == round else reply

    answering[name] = answer


def failures(run):
    return [client.failures for client in run.federation.clients]


@pytest.mark.parametrize("method", ["rolora", "fedtt-plus", "full", "lora+prompted"])
def test_sites_end_with_the_weights_of_the_simulation(joined, run, tiny, tmp_path, method):
    joined()
    same = {"method": method, "rounds": 3, "options": {"federation.share": 0.7}}
    same["validation"] = write_rows(tmp_path / "public.jsonl", UNSEEN)
    real = run(**same)
    simulated = gluetune.train(
        ROWS,
        model=tiny("bert"),
        simulate_clients=3,
        classes=CLASSES,
        out=tmp_path / "simulated",
        **OPTIONS | same,
    )
    assert_same_weights(real, simulated)
    assert (real.score, real.n) == (simulated.score, 8)
    assert real.federation.bytes_sent == simulated.federation.bytes_sent
    assert record(real)["protocol"]["trained_rows"] == record(simulated)["protocol"]["trained_rows"]
    assert gluetune.load(real.path).predict(["good film"])[0].prediction in CLASSES.split(",")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda row: row | {"text_pair": "the film"}, {}),
        (
            lambda row: row | {"label": len(row["text"]) / 7},
            {"classes": None, "kind": "number", "label_range": "0,9"},
        ),
        (
            lambda row: row | {"label": [row["label"], *["great"] * ("a" in row["text"])]},
            {"kind": "multilabel"},
        ),
    ],
)
def test_pairs_numbers_and_several_labels(joined, run, tmp_path, change, options):
    rows = list(map(change, ROWS))
    joined(dealt(rows), table={"kind": options.get("kind")})
    scored = run(rounds=1, validation=write_rows(tmp_path / "public.jsonl", rows), **options)
    assert (scored.n, failures(scored)) == (len(rows), [0, 0, 0])
    assert run("unscored", rounds=1, **options).score is None


def test_sites_may_hold_a_benchmark(joined, run, made_up_data):
    joined(dict.fromkeys("ABC", "superglue/copa"), data_dir=made_up_data, limit=4)
    result = run(rounds=1, classes=None, data_dir=made_up_data)
    assert (result.task, result.split, failures(result)) == ("superglue/copa", "validation", [0, 0, 0])
    assert [client.rows for client in result.federation.clients] == [4, 4, 4]


def test_a_private_run_reports_what_the_sites_spent_and_a_second_is_refused(joined, run, tmp_path):
    joined(
        dict(zip("ABC", (ROWS[::2], ROWS[1::2], ROWS[8:24]), strict=True)),
        max_epsilon=3,
        table={"classes": CLASSES},
    )
    result = run(epsilon=3, rounds=2)
    assert 2.9 < result.privacy.epsilon <= result.privacy.total_epsilon <= 3
    assert (result.privacy.steps, result.privacy.sample_rate) == (4, 4 / 16)
    assert [client.epsilon for client in result.federation.clients] == [result.privacy.epsilon] * 3
    assert "loss" not in (result.path / "log.jsonl").read_text()
    with pytest.raises(UsageError, match=r"A, B, C: .* --max-epsilon"):
        run("again", epsilon=3, rounds=2)
    assert not (tmp_path / "again" / "run.json").exists()


def test_a_site_that_refuses_is_left_out_unless_the_quorum_needs_it(joined, run):
    joined()
    joined({"B": dealt()["B"]}, max_epsilon=1, table={"classes": CLASSES})
    with pytest.raises(UsageError, match="B: it has a --max-epsilon"):
        run(options={"federation.quorum": 1})
    assert failures(run()) == [0, 3, 0]


def test_unusable_replies_are_left_out_and_reported(joined, run):
    def not_finite(reply):
        tensors = messages.decode_tensors(reply, {"room": torch.zeros(len(reply))})
        return messages.encode(
            messages.decode_header(Reply, reply), {name: tensor / 0 for name, tensor in tensors.items()}
        )

    answering = joined()
    during(answering, "A", 0, not_finite)
    during(answering, "B", 1, lambda reply: reply[:-9])
    during(answering, "B", 2, lambda _: b"\x1b[2J")
    result = run()
    assert failures(result) == [1, 2, 0]
    assert "left_out" in [warning.code for warning in result.warnings]


def test_a_site_that_comes_late_counts_by_its_rows(joined, run):
    answering = joined()
    late = answering.pop("A")
    during(answering, "C", 0, lambda reply: answering.update(A=late) or reply)
    result = run()
    assert (failures(result), result.federation.clients[0].rows) == ([1, 0, 0], 11)


def test_with_too_few_sites_the_run_stops_and_resumes(joined, run):
    answering = joined()
    whole = run("whole")
    for name in "BC":
        during(answering, name, 1, lambda _: "it lost its connection")
    with pytest.raises(RunError, match="--resume"):
        run()
    joined()
    resumed = run(resume=True)
    assert resumed.resumed_from_step == 2
    assert_same_weights(resumed, whole)
    answering.clear()
    assert run(resume=True).path == resumed.path


def test_a_round_that_is_done_again_counts_in_the_ledger_and_not_in_the_run(joined, run):
    held = dict(zip("ABC", (ROWS[::2], ROWS[1::2], ROWS[8:24]), strict=True))
    answering = joined(held)
    for name in "BC":
        during(answering, name, 1, lambda _: "it lost its connection")
    with pytest.raises(RunError, match="--resume"):
        run(epsilon=3, rounds=2)
    joined(held)
    privacy = run(epsilon=3, rounds=2, resume=True).privacy
    assert privacy.steps == 4 and privacy.epsilon <= 3 < privacy.total_epsilon


def test_sigterm_ends_the_round_and_saves_it(joined, run):
    during(joined(), "A", 1, lambda reply: os.kill(os.getpid(), signal.SIGTERM) or reply)
    with pytest.raises(Interrupted, match="Stopped at step 4"):
        run()
    assert run(resume=True).resumed_from_step == 4


def test_the_command_prints_what_train_prints(joined, cli, federation, tiny, tmp_path):
    command = ["federate", "run", federation, "--model", tiny("bert"), "--rounds", 1, "--local-steps", 1]
    command += ["--wait", "0s", "--out", tmp_path / "run"]
    status, output = cli(*command, "--classes", CLASSES)
    assert (status, output["error"]["code"]) == (1, "too_few_clients")
    joined()
    assert cli(*command)[1]["error"]["code"] == "needs_classes"
    status, output = cli(*command, "--classes", "yes,no")
    assert (status, output["error"]["code"]) == (2, "refused")
    status, output = cli(*command, "--classes", CLASSES, "--set", "lora.rank=2")
    assert (status, output["task"], output["privacy"], output["resumed_from_step"]) == (
        0,
        "hospitals",
        None,
        0,
    )


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"simulate_clients": 3}, "not_for_sites"),
        ({"plugin": "method.py"}, "not_for_sites"),
        ({"trust_remote_code": True}, "not_for_sites"),
        ({"validation": 0.2}, "not_for_sites"),
        ({"select_on": "holdout"}, "not_for_sites"),
        ({"round_timeout": "soon"}, "bad_option"),
        ({"validation": "missing.csv"}, "missing_file"),
        ({"method": "lorra"}, "unknown_method"),
        ({}, "not_serving"),
    ],
)
def test_mistakes_need_no_sites(run, options, code):
    with pytest.raises(UsageError) as caught:
        run(**options)
    assert caught.value.code == code
