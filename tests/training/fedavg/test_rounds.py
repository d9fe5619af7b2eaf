from collections import Counter

import numpy as np
import pytest
import torch

import gluetune
from gluetune.core.seeds import derive
from gluetune.methods.federated import FederationOptions
from gluetune.privacy.ledger import Ledger
from gluetune.runs.record import Client
from gluetune.tasks.task import Example
from gluetune.training.fedavg.clients import Upload, snapshot
from gluetune.training.fedavg.rounds import FedAvg, max_client_steps, sample_clients
from gluetune.training.fedavg.simulation import Simulation, partition_rows
from gluetune.training.strategies import SingleProcess, Stalled
from tests.support import runs
from tests.support.tiny import SEPARABLE, build, separable

TASK, EXAMPLES = separable()
FEDERATED = {"method": "lora", "simulate_clients": 2, "rounds": 3, "local_steps": 2, "lr": 1e-2}


def federation(folder, method="lora", clients=2, **request):
    request = {"rounds": 2, "local_steps": 2, "batch_size": 2, "lr": 1e-2} | request
    return build(folder, TASK, method, clients=clients, **request)


class Scripted:
    """Clients that upload one value in every entry, or whatever a function makes of the state."""

    def __init__(self, *replies):
        self.replies = replies

    def start(self, recipe):
        pass

    def exchange(self, model, round, drawn, state):
        for number in drawn:
            reply = self.replies[number]
            if isinstance(reply, int | float):
                reply = {name: torch.full_like(tensor, reply) for name, tensor in state.items()}
            yield (
                number,
                reply if isinstance(reply, str) else Upload(reply(state) if callable(reply) else reply, 0.0),
            )


def one_round(model, recipe, sizes, *replies):
    rounds = FedAvg(
        model, recipe, Scripted(*replies), [Client(name=f"c{at}", rows=size) for at, size in enumerate(sizes)]
    )
    next(rounds.advance(0))
    return rounds


def only_value(model):
    (value,) = torch.cat([tensor.ravel() for tensor in snapshot(model).values()]).unique().tolist()
    return value


@pytest.mark.parametrize(
    ("weighting", "sizes", "uploads", "mean"),
    [
        ("size", (10, 30), (1, 2), 1.75),
        ("even", (10, 30), (1, 2), 1.5),
        ("size", (1, 3), (0, 4), 3),
        ("size", (3, 1), (4, 0), 3),
    ],
)
def test_uploads_are_averaged_by_rows_or_evenly(tiny, weighting, sizes, uploads, mean):
    model, recipe = federation(tiny("bert"), options={"federation": {"weighting": weighting}})
    one_round(model, recipe, sizes, *uploads)
    assert only_value(model) == mean


def test_plain_averaging_takes_factors_and_cores_apart(tiny):
    model, recipe = federation(tiny("bert"), options={"lora": {"rank": 1, "alpha": 1}})
    one_round(model, recipe, (1, 1), 1, 3)
    assert all((update.b @ update.a == 4).all() for update in model.parts["lora"].updates.values())

    model, recipe = federation(tiny("bert"), "fedtt")
    train = model.parts["fedtt"].trains()[0]
    before = train.matrix().detach()

    def tripled(state):
        return {
            name: tensor * (3 if name.endswith(("cores.0", "cores.1")) else 1)
            for name, tensor in state.items()
        }

    one_round(model, recipe, (1, 1), dict, tripled)
    torch.testing.assert_close(train.matrix(), 4 * before)


@pytest.mark.parametrize(
    "bad",
    [
        float("nan"),
        "it did not answer",
        lambda state: {},
        lambda state: {name: tensor[:1] for name, tensor in state.items()},
    ],
)
def test_a_bad_upload_is_left_out_and_counted(tiny, bad):
    model, recipe = federation(tiny("bert"))
    rounds = one_round(model, recipe, (1, 1), bad, 2)
    assert only_value(model) == 2 and [client.failures for client in rounds.stats.clients] == [1, 0]


def test_too_few_replies_stop_the_round_and_change_nothing(tiny):
    model, recipe = federation(tiny("bert"), clients=3)
    before = snapshot(model)
    with pytest.raises(Stalled, match="1 of 3"):
        one_round(model, recipe, (1, 1, 1), "gone", "gone", 2)
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "sent", "exact"),
    [
        ("lora", ["ab", "ab"], False),
        ("la-lora", ["ab", "ab"], False),
        ("ffa-lora", ["b", "b"], True),
        ("rolora", ["b", "a"], True),
    ],
)
def test_the_average_is_exact_where_one_factor_is_shared(tiny, method, sent, exact):
    model, recipe = federation(tiny("bert"), method)
    name, update = next(iter(model.double().parts["lora"].updates.items()))
    clients = Simulation(EXAMPLES, 2)
    steps = FedAvg(model, recipe, clients, clients.enrol(recipe)).advance(0)
    for round, factors in enumerate(sent):
        state, client_updates = snapshot(model), []
        for member in clients.members:
            upload = member.train(model, recipe, round, state)
            assert "".join(key[-1] for key in upload.tensors if name in key) == factors
            client_updates.append(update.b @ update.a)
        model.restore(state)
        next(steps)
        assert torch.allclose(update.b @ update.a, sum(client_updates) / 2, rtol=0, atol=1e-12) == exact


def test_fedtt_plus_leaves_the_other_cores_and_the_biases_as_they_were(tiny):
    model, recipe = federation(tiny("bert"), "fedtt-plus")
    train, clients = model.parts["fedtt"].trains()[0], Simulation(EXAMPLES, 2)
    rounds, last = FedAvg(model, recipe, clients, clients.enrol(recipe)).advance(0), len(train.cores) - 1
    for inner in (1, 2):
        before = [core.clone() for core in train.cores]
        next(rounds)
        assert [at for at, core in enumerate(train.cores) if not core.equal(before[at])] == [0, inner, last]
    assert not train.bias.any()


def test_no_state_leaks_from_one_client_to_the_next(tiny):
    model, recipe = federation(tiny("bert"))
    (clients := Simulation(EXAMPLES, 2)).enrol(recipe)
    state = snapshot(model)
    forwards, backwards = (
        {at: upload.tensors for at, upload in clients.exchange(model, 0, order, state)}
        for order in ([0, 1], [1, 0])
    )
    torch.testing.assert_close(forwards, backwards, rtol=0, atol=0)


def test_one_client_under_plain_descent_is_central_training(tiny):
    options = {"clients": 1, "options": {"adamw": {"optimiser": "sgd"}}}
    (model, recipe), (central, _) = (federation(tiny("bert"), **options) for _ in range(2))
    clients = Simulation(EXAMPLES, 1)
    list(FedAvg(model, recipe, clients, clients.enrol(recipe)).advance(0))
    list(
        SingleProcess(central, recipe.model_copy(update={"seed": derive(0, "client", 0)}), EXAMPLES).advance(
            0
        )
    )
    torch.testing.assert_close(snapshot(model), snapshot(central), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("split", "clients"), list(zip(["even", "dirichlet"] * 2, [7, 7, 1000, 1000], strict=True))
)
def test_every_row_is_dealt_once_and_each_client_gets_a_batch(split, clients):
    rows = [Example(str(row), {}, "ab"[row % 2]) for row in range(3001)]
    shards = partition_rows(rows, clients, 16, FederationOptions(split=split, concentration=0.1), 0)
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(3001))
    assert min(map(len, shards)) >= min(16, 3001 // clients)
    if clients == 7:
        assert (max(abs((shard % 2).mean() - 0.5) for shard in shards) > 0.3) == (split == "dirichlet")


def test_noise_is_set_for_the_client_that_is_drawn_most(tiny):
    _, recipe = federation(tiny("bert"), clients=8, rounds=20, options={"federation": {"share": 0.3}})
    drawn = [sample_clients(recipe, 8, round) for round in range(20)]
    assert {len(set(sample)) for sample in drawn} == {2}
    assert max_client_steps(recipe, 8) == 2 * max(Counter(np.ravel(drawn)).values()) > 2 * 20 * 2 / 8


@pytest.mark.parametrize("method", ["lora", "ffa-lora", "rolora", "la-lora", "fedtt", "fedtt-plus"])
def test_each_method_learns_from_skewed_clients(train, reviews, method):
    """The head is frozen, so that it cannot do the method's work."""
    request = {"method": method, "rounds": 8, "local_steps": 4, "batch_size": 8, "lr": 2e-2}
    options = {"federation.split": "dirichlet", "head.trains": "none"}
    run = train(SEPARABLE * 6, "modernbert", validation=reviews, options=options, **FEDERATED | request)
    assert run.score == 100 and run.protocol.clients == 2


def test_a_run_counts_its_bytes_and_resumes_between_rounds(train):
    options = FEDERATED | {"method": "rolora"}
    unbroken = train(out="unbroken", **options)
    with runs.after_step(4, runs.crash), pytest.raises(runs.Crash):
        train(checkpoint_every=1, **options)
    resumed = train(resume=True, **options)
    assert resumed.resumed_from_step == 2 and resumed.federation == unbroken.federation
    runs.assert_same_weights(resumed, unbroken)
    one_factor = sum(tensor.numel() for name, tensor in runs.weights(resumed).items() if name.endswith(".a"))
    assert resumed.federation.bytes_sent == 3 * 2 * 4 * (resumed.cost.trained_values - one_factor)


def test_a_run_whose_clients_all_overflow_stops_and_keeps_its_checkpoint(train, tmp_path):
    with pytest.raises(gluetune.RunError, match="--resume"):
        train(**FEDERATED | {"lr": 1e30})
    assert (tmp_path / "run" / "checkpoint.safetensors").exists()


def test_clients_train_with_the_rate_that_was_settled_after_they_enrolled(train, monkeypatch):
    given = train(out="given", **FEDERATED)
    monkeypatch.setattr(
        "gluetune.pipeline.run.measure_defaults", lambda job, model, recipe: recipe.replace(lr=1e-2)
    )
    settled = train(out="settled", **FEDERATED | {"lr": 1e-6})
    torch.testing.assert_close(runs.saved_probabilities(settled), runs.saved_probabilities(given))


def test_each_private_client_keeps_its_own_account_of_every_attempt(train):
    options = FEDERATED | {
        "method": "la-lora",
        "epsilon": 3,
        "classes": "terrible,great",
        "simulate_clients": 3,
        "batch_size": 2,
    }
    with runs.after_step(5, runs.crash), pytest.raises(runs.Crash):
        train(checkpoint_every=4, **options | {"rounds": 4})
    run = train(resume=True, **options | {"rounds": 4})
    assert [client.rows for client in run.federation.clients] == [3, 3, 2]
    assert all(2.9 < client.epsilon <= 3 for client in run.federation.clients)
    assert run.privacy.epsilon == max(client.epsilon for client in run.federation.clients)
    charges = Ledger.of(EXAMPLES).charges()
    assert [event.steps for _, _, event in charges] == [4] * 6 and run.privacy.steps == 8
    assert [event.sample_rate for _, _, event in charges[:3]] == [2 / 3, 2 / 3, 1]


def test_what_cannot_be_averaged_is_refused(train):
    with pytest.raises(gluetune.UsageError, match="federation cannot be combined with smart"):
        train(**FEDERATED | {"method": "lora+smart"})
