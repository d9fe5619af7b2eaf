"""The parameter-efficient parts under other steps, terms and courses, none of which knows of them."""

import pytest

import gluetune
from tests.methods.test_dp_sgd import EXAMPLES, assert_one_pass_tells_examples_apart, private
from tests.support import runs

SHORT = {"prompt-tuning": {"length": 4}}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("roberta", "adapter"),
        ("llama", "adapter"),
        ("t5", "adapter"),
        ("bert", "bitfit"),
        ("gpt2", "bitfit"),
        ("llama", "bitfit+prompted"),
        ("t5", "bitfit"),
        ("bert", "prompt-tuning"),
        ("t5", "prompt-tuning"),
    ],
)
def test_private_training_takes_its_fast_path(tiny, family, method):
    model, _ = private(tiny(family), method, options=SHORT if method == "prompt-tuning" else None)
    assert_one_pass_tells_examples_apart(model, EXAMPLES[2:6])


def test_mezo_lowers_the_loss_by_the_prompt_alone(train):
    run = train(family="gpt2", method="mezo+prompt-tuning", options=SHORT, steps=30, batch_size=8, lr=1e-2)
    losses = [line["loss"] for line in runs.lines(run.path / "log.jsonl")]
    assert losses[-1] < 0.98 * losses[0] and run.cost.trained_values == 4 * 32


def test_an_adapter_trains_within_a_budget(train):
    run = train(method="adapter", epsilon=3, classes=["great", "terrible"])
    assert 2.9 < run.privacy.epsilon <= 3
    assert runs.weights(run)["adapter.adapters.main_0_ffn_out.up.bias"].any()


@pytest.mark.parametrize("family", ["gpt2", "llama"])  # With biases of its own, and with added ones.
def test_clients_learn_biases_together(train, family):
    run = train(family=family, method="bitfit", simulate_clients=4, rounds=16, local_steps=1, lr=5e-2)
    assert len(run.federation.clients) == 4 and run.score == 100


def test_an_adapter_learns_under_smart(train):
    assert train(family="llama", method="adapter+smart", steps=15, batch_size=8, lr=1e-2).score == 100


def test_added_biases_are_not_silently_lost_in_a_warm_start(train):
    first = train(family="t5", method="bitfit", out="first", steps=1)
    with pytest.raises(gluetune.UsageError, match="bitfit cannot be merged"):
        train(family="t5", method="lora", init_from=first)
