"""A refusal of a method names what the user typed, and says what to do."""

import shlex

import pytest

import gluetune
from gluetune.methods import registry
from gluetune.methods.peft.bridge_options import TYPES
from gluetune.runs.folder import RunFolder
from tests.support import runs


@pytest.mark.parametrize("name", sorted(TYPES.keys() - {"lora"}))
def test_a_method_of_the_peft_library_points_to_the_bridge(name):
    with pytest.raises(gluetune.UsageError) as refusal:
        registry.parse(name.upper())
    assert refusal.value.code == "unknown_method"
    assert refusal.value.message.endswith(f"Use --method peft --set peft.type={name}.")


def test_the_suggested_spelling_keeps_the_other_methods_and_trains(cli, tiny, reviews, tmp_path):
    command = ["train", reviews, "--model", tiny("bert"), "--steps", 1, "--out", tmp_path / "run"]
    status, result = cli(*command, "--method", "ia3+r3f")
    suggestion = result["error"]["message"].partition("Use ")[2].rstrip(".")
    assert (status, suggestion) == (2, "--method peft+r3f --set peft.type=ia3")
    assert cli(*command, *shlex.split(suggestion))[0] == 0
    assert runs.record(RunFolder(tmp_path / "run"))["recipe"]["pieces"]["part"]["peft"]["type"] == "ia3"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"method": "lora", "family": "albert"},
            "lora cannot find the linear layers of albert models. Use --method full.",
        ),
        (
            {"method": "quick", "family": "albert"},
            "lora cannot find the linear layers of albert models. lora comes with quick. Use --method full.",
        ),
        (
            {"method": "realformer", "family": "mpnet"},
            "realformer needs a model whose attention scores gluetune can reach, such as BERT or Llama, "
            "which this mpnet model is not. Choose another --method or --model.",
        ),
        (
            {"method": "mezo+smart"},
            "smart needs backpropagation, which mezo does not provide. Choose another --method.",
        ),
        (
            {
                "method": "setfit",
                "task": [{"text": f"a {n}", "label": n / 7} for n in range(30)],
                "kind": "number",
            },
            "setfit needs a task with one class per row, which table is not. Choose another --method.",
        ),
        (
            {"method": "subregweigh+prompted"},
            "subregweigh needs a readout that ends in a linear layer, but this run's readout is prompted. "
            "Choose another --method.",
        ),
        ({"method": "distill"}, "distill needs a teacher (--teacher). Add that, or choose another --method."),
        (
            {"method": "adamw+mezo"},
            "adamw and mezo are both a step (an optimiser), and a run can have only one. Drop one of the "
            "two.",
        ),
        (
            {"method": "full+rolora"},
            "full cannot be combined with lora: one trains the backbone and the other freezes it. "
            "lora comes with rolora. Drop one of the two.",
        ),
        (
            {"method": "q8bert", "epsilon": 8, "classes": "great,terrible"},
            "dp-sgd cannot be combined with q8bert: what it learns from the rows outside the gradient would "
            "get no noise. dp-sgd comes with a privacy budget (--epsilon). Drop one of the two.",
        ),
        (
            {"method": "pvera"},
            "pvera is a method of the peft library that gluetune cannot run: it needs a loss or a callback "
            "that only peft's own model and trainer provide. `gluetune methods` lists those that it can.",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(train, arguments, message):
    with pytest.raises(gluetune.UsageError) as refusal:
        train(**arguments)
    assert refusal.value.message == message
