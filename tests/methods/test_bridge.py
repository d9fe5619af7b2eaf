import sys
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import gluetune
from gluetune.methods.peft.bridge_options import REFUSED, TYPES
from gluetune.training.build import move_to_device
from tests.support import runs
from tests.support.parts import randomised
from tests.support.tiny import UNSEEN, batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
#: Where a type's defaults are wider than the tiny models.
SMALLER = {
    "oft": {"oft_block_size": 8},
    "randlora": {"r": 8},
    "road": {"group_size": 8},
    "vblora": {"vector_length": 8},
}


def options(name, **more):
    return {"peft": {"type": name, **SMALLER.get(name, {}), **more}}


def bridged(folder, name, method="peft", **request):
    return build(folder, TASK, method, options=options(name), **request)[0]


@pytest.mark.parametrize("name", TYPES)
def test_each_type_computes_what_it_does_inside_peft_and_merges(tiny, name):
    folder = tiny("roberta", labels=TASK.classes)
    ours = randomised(bridged(folder, name), "peft", spread=0.1)
    config = ours.parts["peft"].tuner.peft_config["default"]
    paths = {kind: f"attention.self.{kind}" for kind in ("query", "key", "value")} | {
        "ffn_out": "output.dense"
    }
    path_of = {
        f"main_{layer}_{kind}": f"roberta.encoder.layer.{layer}.{paths[kind]}"
        for layer in (0, 1)
        for kind in TYPES[name].sites
    }
    targets = {"target_modules": list(path_of.values())}
    if name == "ia3":
        targets["feedforward_modules"] = [path for path in path_of.values() if path.endswith("dense")]
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    theirs = peft.get_peft_model(hf_model, replace(config, **targets)).eval()
    state = {
        ".".join(path_of.get(step, step) for step in key.split(".")): tensor
        for key, tensor in ours.parts["peft"].tuner.state_dict().items()
    }
    assert not theirs.base_model.load_state_dict(state, strict=False).unexpected_keys
    texts = [example.fields["text"] for example in EXAMPLES]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    expected = theirs(**inputs).logits
    assert not torch.allclose(expected, scores_of(build(folder, TASK)[0], EXAMPLES), atol=1e-4)
    torch.testing.assert_close(scores_of(ours, EXAMPLES), expected, atol=1e-5, rtol=1e-4)
    assert ours.parts["peft"].merge(ours)
    torch.testing.assert_close(scores_of(ours, EXAMPLES), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", TYPES)
def test_each_type_learns_in_bf16_and_is_whole_in_what_a_run_saves(tiny, name):
    model, other = (bridged(tiny("gpt2"), name, precision="bf16") for _ in range(2))
    other.restore(randomised(model, "peft", spread=0.1).saved())
    saved = model.saved().values()
    assert len({tensor.data_ptr() for tensor in saved}) == len(saved)
    for each in (model, other):
        move_to_device(each, torch.device("cpu"))
    assert scores_of(model, EXAMPLES).equal(scores_of(other, EXAMPLES))
    model.loss(batch_of(model, EXAMPLES), dropout=0).sum().backward()
    assert all(parameter.grad.any() for parameter in model.trained().values())


@pytest.mark.parametrize(
    ("name", "family", "rate"),
    [("ia3", "llama", 5e-2), ("vera", "gpt2", 5e-2), ("loha", "roberta", 2e-2), ("oft", "qwen2", 2e-2)],
)
def test_a_run_learns_and_reloads(train, name, family, rate):
    """dora is the bridge's row in the conformance suite."""
    run = train(family=family, method="peft", options=options(name), lr=rate, steps=30, batch_size=8)
    assert run.score == 100
    predictions = gluetune.load(run.path).predict([row["text"] for row in UNSEEN])
    torch.testing.assert_close(runs.probabilities(predictions), runs.saved_probabilities(run))


@pytest.mark.parametrize(("name", "family"), [("vera", "t5"), ("vblora", "gpt2")])
def test_a_type_whose_layers_share_tensors_resumes_exactly(train, name, family):
    request = {"family": family, "method": "peft", "options": options(name), "steps": 3}
    with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
        train(checkpoint_every=2, **request)
    resumed = train(resume=True, **request)
    assert resumed.resumed_from_step == 2
    runs.assert_same_weights(resumed, train(out="unbroken", **request))


def test_the_backbone_keeps_its_names_and_its_other_edits(tiny):
    alone, beside = build(tiny("gpt2"), TASK, "lora")[0], bridged(tiny("gpt2"), "loha", "peft+lora")
    assert beside.backbone.weights().keys() == alone.backbone.weights().keys()
    torch.testing.assert_close(*(scores_of(randomised(each, "lora"), EXAMPLES) for each in (alone, beside)))


def test_a_types_own_options_come_from_the_command_sequence(cli, tiny, reviews, tmp_path):
    settings = [f"--set=peft.{each}" for each in ("type=LoRA", "r=3", "use_rslora=true", "sites=ffn_in")]
    arguments = ["--model", tiny("bert"), "--method", "peft", "--steps", 1, "--out", tmp_path / "run"]
    assert cli("train", reviews, *arguments, *settings)[0] == 0
    saved = runs.weights(gluetune.load(tmp_path / "run"))
    assert {tuple(tensor.shape) for name, tensor in saved.items() if name.startswith("peft.")} == {
        (3, 32),
        (64, 3),
    }


@pytest.mark.parametrize("name", [*REFUSED, "PREFIX_TUNING", "no-such"])
def test_a_type_that_cannot_work_is_refused_before_a_model_loads(reviews, tmp_path, name):
    reason = REFUSED.get(name.lower().replace("_", "-"), "no such type")
    with pytest.raises(gluetune.UsageError, match=f"peft.type is '{name}': .*{reason}.*dora"):
        gluetune.train(
            reviews, model=str(tmp_path), method="peft", options=options(name), out=tmp_path / "run"
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_alfa": 4}, "Did you mean peft.lora_alpha"),
        ({"r": "many"}, "peft.r is 'many'"),
        ({"r": 0}, "peft refuses dora"),
        ({"init_lora_weights": "pissa"}, "Unknown option 'peft.init_lora_weights'"),
        ({"sites": "ffn_gate"}, "peft.sites names ffn_gate"),
        ({"type": "road"}, "peft refuses road.*group_size"),
        ({"type": "vera", "r": 0}, "peft refuses vera"),
        ({"type": "vera", "r": -1}, "peft refuses vera"),
        ({"type": "vblora", "vector_length": 8, "topk": 300}, "peft refuses vblora"),
        ({"type": "loha", "rank_dropout": 3}, "peft.rank_dropout is 3: it should be less than 1"),
        ({"type": "boft", "boft_n_butterfly_factor": 2}, "Unknown option"),
    ],
)
def test_a_bad_option_is_named(train, given, message):
    with pytest.raises(gluetune.UsageError, match=message):
        train(method="peft", options={"peft": given})


def test_a_size_that_peft_changes_is_told_once(tiny, capsys):
    build(tiny("bert"), TASK, "peft", options=options("oft", oft_block_size=3))
    assert capsys.readouterr().err.count("Adjusted `oft_block_size` to (2)") == 1


def test_the_missing_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    monkeypatch.delitem(sys.modules, "gluetune.methods.peft.bridge", raising=False)
    with pytest.raises(gluetune.UsageError, match=r"gluetune\[peft\]"):
        train(method="peft")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_pissa_starts_at_the_principal_components_and_changes_no_answer(tiny, quantize):
    model = bridged(tiny("llama"), "pissa", quantize=quantize)
    plain, _ = build(tiny("llama"), TASK, "lora", quantize=quantize)
    torch.testing.assert_close(scores_of(model, EXAMPLES), scores_of(plain, EXAMPLES), atol=1e-5, rtol=0)
    layer = model.parts["peft"].tuner.model["main_0_query"]
    u, s, vh = torch.linalg.svd(next(iter(plain.backbone.sites("query").values())).weight)
    update = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    torch.testing.assert_close(update, u[:, :8] * s[:8] @ vh[:8], atol=1e-4, rtol=0)
    assert not model.backbone.altered


def test_adalora_ends_within_its_budget_and_spreads_it_unevenly(train):
    run = train(method="adalora", steps=12, lr=1e-2, options={"adalora": {"interval": 2}})
    ranks = runs.record(run)["findings"]["adalora"]["ranks"]
    assert sum(ranks.values()) == 4 * len(ranks) == 4 * 12 and len(set(ranks.values())) > 1


def test_adalora_has_pefts_regulariser(tiny):
    model, _ = build(tiny("bert"), TASK, "adalora")
    part = randomised(model, "adalora").parts["adalora"]
    ours = part.term(model, model(batch_of(model, EXAMPLES)))
    part.tuner.peft_config["default"].orth_reg_weight = 0.1
    part.tuner.model.forward = lambda: SimpleNamespace(loss=torch.zeros(()))
    torch.testing.assert_close(ours, part.tuner().loss.expand(len(EXAMPLES)))
