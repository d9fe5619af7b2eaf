"""Runs of the expert methods, from the request to the report."""

from pathlib import Path

import pytest
import torch

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.methods.experts.options import ExpertOptions
from gluetune.studies.design import read_design
from tests.analysis.report.made_up_runs import sections
from tests.support import runs
from tests.support.tiny import SEPARABLE

EXAMPLES = Path(__file__).parents[3] / "examples"
PRIVATE = {"epsilon": 8, "classes": ["great", "terrible"]}
TEXTS = [row["text"] for row in SEPARABLE]


@pytest.mark.parametrize(
    ("method", "request_", "words"),
    [
        ("star", {"options": {"star.active": 9}}, "star.active is 9, and there are only 8"),
        ("cosine-moe", {"options": {"cosine-moe.experts": 2}}, "cosine-moe.active is 4"),
        ("dynmoe", {"options": {"dynmoe.experts": 17}}, "the pool holds 16"),
        ("dynmoe", {"options": {"dynmoe.pool": 33}}, "its own direction among this model's 32"),
        ("star", {"options": {"star.experts": 33}}, "its own direction among this model's 32"),
        ("star", {"options": {"star.layers": "0,2"}}, "star.layers names 2, and this model has 0 to 1"),
        ("star", {"options": {"star.layers": -1}}, "star.layers is -1"),
        ("star", {"options": {"star.decoder_layers": 0}}, "needs an encoder-decoder"),
        ("star", {"options": {"star.decoder_layers": 2}, "family": "t5"}, "decoder_layers names 2"),
        ("star", {"options": {"star.test_time": True, "star.basis": "random"}}, "Drop one"),
        *(
            (method, PRIVATE, f"dp-sgd cannot be combined with {method}")
            for method in ("cosine-moe", "dynmoe", "star")
        ),
        ("dynmoe", {"simulate_clients": 2}, "only weights are averaged"),
        ("star+dynmoe", {}, "one router"),
        ("star+adapter", {}, "edits the feed-forward layers"),
        ("star+adamix", {}, "edits the feed-forward layers"),
        ("star+prompt-tuning", {}, "wreck the experts"),
        ("star+mezo", {}, "needs backpropagation"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(train, monkeypatch, method, request_, words):
    monkeypatch.delattr(Pretrained, "load")
    with pytest.raises(gluetune.UsageError, match=words):
        train(method=method, **request_)


@pytest.mark.parametrize(("depth", "layer"), [(24, 10), (12, 10), (11, 9), (6, 4), (1, 0)])
def test_the_default_layer(depth, layer):
    assert ExpertOptions().converted(depth) == [(layer, "main")]


def test_dynmoes_changes_are_logged_saved_and_reported(train):
    run = train(method="dynmoe", options={"dynmoe.experts": 2}, steps=3)
    steps = [line["experts"]["0"] for line in runs.lines(run.path / "log.jsonl")]
    assert [step.get("added") for step in steps] == [None, None, [2]]
    assert runs.weights(run)["dynmoe.main_0.router.live"].nonzero().flatten().tolist() == [0, 1, 2]
    assert "Added 3 none expert 2 The saved model has 3 live experts" in sections(run.path)["experts"]
    assert "router_collapse" not in str(runs.record(run)["warnings"])


def test_a_collapsed_router_gets_a_warning(train):
    def collapse(model):
        router = model.parts["cosine-moe"].layers["0"].router
        router.projection.bias.detach().copy_(1e4 * router.embeddings[5].detach())
        router.log_scale.detach().fill_(5)

    with runs.after_step(2, collapse):
        run = train(method="cosine-moe")
    (warning,) = (notice for notice in runs.record(run)["warnings"] if notice["code"] == "router_collapse")
    assert "layer 0 has collapsed: expert 5 gets 100%" in warning["message"]


def test_the_test_time_update_changes_predictions_and_leaves_no_trace(train):
    plain, adapting = (
        train(method="star", out=str(on), lr=1e-2, options={"star.test_time": on, "star.basis_rate": 0.1})
        for on in (False, True)
    )
    basis = "star.main_0.router.basis"
    assert torch.equal(runs.weights(plain)[basis], runs.weights(adapting)[basis])
    assert not torch.equal(runs.saved_probabilities(plain), runs.saved_probabilities(adapting))
    loaded = gluetune.load(adapting.path)
    assert loaded.predict(TEXTS) == loaded.predict(TEXTS)


def test_a_warm_start_copies_the_trained_network_but_keeps_trained_experts(train):
    def assert_continues(source, out):
        run = train(method="star", init_from=source, out=out, lr=1e-12, options={"star.basis_rate": 1e-12})
        torch.testing.assert_close(runs.saved_probabilities(run), runs.saved_probabilities(source))

    dense = train(out="dense", lr=1e-2)
    assert_continues(dense, "converted")
    experts = train(
        method="star", init_from=dense, out="experts", lr=1e-2, options={"star.basis_rate": 1e-12}
    )
    assert_continues(experts, "again")
    for method in ("full", "lora+star"):
        with pytest.raises(gluetune.UsageError, match="star cannot be merged"):
            train(method=method, init_from=experts)


def test_no_export_format_is_offered(train, tmp_path):
    run = train(method="lora+cosine-moe", steps=1)
    for format in ("transformers", "peft", "onnx"):
        with pytest.raises(gluetune.UsageError, match=r"among experts.*It can take no format"):
            gluetune.export(run.path, format=format, out=tmp_path / format)


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("lora+cosine-moe", {"simulate_clients": 2}),
        ("lora+dynmoe", {"precision": "bf16", "family": "gpt2"}),
        ("star", {"precision": "bf16", "family": "t5", "options": {"star.decoder_layers": 0}}),
        ("star+smart", {"recompute": True}),
        ("dynmoe", {"select_on": "validation", "micro_batch_size": 1}),
    ],
)
def test_experts_combine_with_other_ways_of_training(train, method, request_):
    run = train(method=method, **request_)
    (survey,) = runs.record(run)["findings"]["experts"].values()
    assert sum(survey["weight"]) == pytest.approx(1)
    assert runs.weights(run)[next(name for name in runs.weights(run) if ".router." in name)].isfinite().all()


def test_a_plug_in_supplies_a_router(train, monkeypatch):
    monkeypatch.setattr("gluetune.methods.registry._added", {})
    run = train(method="switch", plugin=EXAMPLES / "switch_router.py", options={"switch.experts": 3})
    step = runs.lines(run.path / "log.jsonl")[0]["experts"]["0"]
    assert (len(step["load"]), sum(step["load"])) == (3, step["tokens"])
    with pytest.raises(gluetune.UsageError, match="dp-sgd cannot be combined with switch"):
        train(method="switch", out="private", **PRIVATE)


@pytest.mark.parametrize(("name", "arms"), [("experts-cola", 13), ("experts-small", 7)])
def test_the_example_studies_are_valid(name, arms):
    assert len(read_design(EXAMPLES / "studies" / f"{name}.toml").cells) == arms
