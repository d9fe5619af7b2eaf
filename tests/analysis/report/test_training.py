"""What the page says of how a run was trained: privacy, federation, sources and experts."""

import numpy as np
import pytest

import gluetune
from gluetune.analysis.report.history import BinnedLoad, RoutingStep
from gluetune.runs.record import Client, Federation, Privacy, Protocol
from gluetune.tasks.task import Prediction
from tests.analysis.made_up import split_of, table_task
from tests.analysis.report.made_up_runs import sections, write_run

PRIVACY = Privacy(
    epsilon=2.5, delta=1e-5, noise_multiplier=0.8, sample_rate=0.02, steps=1200, total_epsilon=4
)
ANSWERED = [(split_of(["yes", "no"]), [Prediction("yes")] * 2)]


@pytest.mark.parametrize("answered", [(), ANSWERED], ids=["unscored", "scored"])
def test_a_private_run_states_its_guarantee_and_has_no_losses(tmp_path, answered):
    page = sections(write_run(tmp_path, table_task(), answered, log=[{"step": 1}], privacy=PRIVACY))
    assert "learning" not in page
    for words in ["ε = 2.50 at δ = 1e-05", "had spent ε = 4.00", "Noise multiplier 0.800", "Steps 1,200"]:
        assert words in page["privacy"]
    assert not any("text 1" in section for section in page.values())


@pytest.mark.parametrize("privacy", [None, PRIVACY])
def test_a_federated_run_lists_its_clients(tmp_path, privacy):
    clients = [
        Client(name="<b>north", rows=1500, rounds=3, failures=1, bytes_sent=2000, epsilon=privacy and 2.5),
        Client(name="south", rows=20),
    ]
    federation = Federation(rounds=3, bytes_sent=2000, bytes_received=3_000_000, clients=clients)
    words = sections(write_run(tmp_path, table_task(), federation=federation, privacy=privacy))["federation"]
    assert "2 clients trained for 3 rounds, sending 2.0 kB of weights and receiving 3.0 MB" in words
    assert f"&lt;b&gt;north 1,500 3 1 2.0 kB {'2.50 ' if privacy else ''}south" in words
    assert ("no privacy guarantee" in words) == (privacy is None)


def test_sources_and_joint_tasks_are_named_even_without_a_score(tmp_path):
    protocol = Protocol(sources=["glue/mnli", "<i>mine"], joint_with=["glue/rte"])
    weights = {"source_weights": {"<i>mine": 0.25, "glue/mnli": 0.75}}
    page = sections(write_run(tmp_path, table_task(), protocol=protocol, findings=weights))
    assert "first learned from glue/mnli , &lt;i&gt;mine" in page["score"]
    assert "also learned glue/rte" in page["score"]
    assert "glue/mnli 0.750 &lt;i&gt;mine 0.250" in page["sources"]


def test_selection_on_half_of_the_validation_rows_is_said(tmp_path):
    protocol = Protocol(selected_on="half", trained_rows=8, available_rows=8)
    assert (
        "other half is scored"
        in sections(write_run(tmp_path, table_task(), ANSWERED, protocol=protocol))["score"]
    )


def test_experts_are_shown_over_training_and_as_saved(tmp_path):
    steps = [
        {"tokens": 10, "load": [10, 0, 0], "added": [2], "removed": [1]},
        {"tokens": 0, "load": [0, 0, 0]},
        {"tokens": 10, "load": [10, 0, 5]},
    ]
    log = [{"step": step, "experts": {"10": routing}} for step, routing in enumerate(steps, 1)]
    survey = {"10": {"live": [0, 2], "load": [1, 0, 0.5], "weight": [0.75, 0, 0.25]}}
    run = write_run(tmp_path, table_task(), log=log, findings={"experts": survey})
    words = sections(run)["experts"]
    for expected in ["Layer 10", "1 expert 1 expert 2", "2 live experts", "1.50 per token", "2 50.0 25.0"]:
        assert expected in words
    assert gluetune.report(run).read_text(encoding="utf-8").count("<img") == 2


def test_neighbouring_steps_are_pooled_by_their_tokens():
    steps = {step: RoutingStep(tokens=3, load=[3, 0]) for step in range(1, 121, 2)}
    steps |= {step: RoutingStep(tokens=1, load=[1, 1]) for step in range(2, 121, 2)}
    edges, load = BinnedLoad.of(dict(sorted(steps.items())))
    assert edges == list(range(0, 121, 2))
    np.testing.assert_allclose(load, [[1] * 60, [0.25] * 60])


@pytest.mark.parametrize(
    "findings", [{"source_weights": ["a"]}, {"experts": {"0": {"live": [1], "load": [1], "weight": [1]}}}]
)
def test_damaged_findings_are_named(tmp_path, findings):
    with pytest.raises(gluetune.UsageError, match=f"findings.{next(iter(findings))}"):
        gluetune.report(write_run(tmp_path, table_task(), findings=findings))
