"""Frozen weights that stay in 16 bits, or are quantised."""

import json
import shutil

import pytest
import torch
import transformers
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file

import gluetune
from gluetune import UsageError
from gluetune.backbones import storage
from gluetune.backbones.compact import CompactWeight, bytes_of, is_quantized, keep_in, widen_all
from gluetune.backbones.compacting import bytes_when_loaded
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.forward import Clock
from gluetune.training import memory
from gluetune.training.build import make_step
from tests.support import runs
from tests.support.tiny import SEPARABLE, batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
TEXTS = [row["text"] for row in SEPARABLE]
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(storage, "_CPU_BLOCK_VALUES", 1)  # Each block is then 64 rows.


def compact_names(model):
    return {name for name, weight in model.backbone.weights().items() if isinstance(weight, CompactWeight)}


def widened_copy(folder, to):
    shutil.copytree(folder, to)
    weights = {name: each.float() for name, each in load_file(to / "model.safetensors").items()}
    save_file(weights, to / "model.safetensors", {"format": "pt"})
    return str(to)


def gradients(model, **options):
    torch.manual_seed(0)
    for weight in model.trained().values():  # Many start at zero, which would hide the others' gradients.
        weight.data += 0.05 * torch.randn_like(weight)
    loss = model.loss(batch_of(model, EXAMPLES), dropout=1, **options).sum()
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.trained().items()}


@pytest.mark.parametrize(
    ("family", "dtype", "method"),
    [
        ("llama", BF16, "lora"),
        ("gemma2", BF16, "lora"),
        ("gpt2", FP16, "lora"),
        ("phi3", BF16, "bitfit"),
        ("opt", FP16, "prompt-tuning"),
        ("t5", FP16, "adapter"),
        ("bert", BF16, "lora+smart"),
        ("llama", BF16, "peft"),
    ],
)
def test_a_16_bit_checkpoint_trains_as_its_fp32_copy_does_and_stays_16_bit(
    tiny, tmp_path, family, dtype, method
):
    folder = tiny(family, dtype=dtype)
    narrow, _ = build(folder, TASK, f"{method}+prompted", recompute=family == "llama")
    wide, _ = build(widened_copy(folder, tmp_path / "wide"), TASK, f"{method}+prompted")
    torch.testing.assert_close(gradients(narrow), gradients(wide), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(scores_of(narrow, EXAMPLES), scores_of(wide, EXAMPLES), atol=1e-4, rtol=1e-4)
    matrices = {name for name, weight in narrow.backbone.weights().items() if weight.ndim == 2}
    assert compact_names(narrow) == matrices and not compact_names(wide)


def test_backpropagation_keeps_no_wide_copy_of_a_weight(tiny):
    model, _ = build(tiny("llama", dtype=BF16), TASK, "lora")
    shapes, kept = {(64, 32), (32, 64), (32, 32)}, []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.shape) or each, lambda each: each
    ):
        model.loss(batch_of(model, EXAMPLES[:3]), dropout=0)
    assert kept and shapes.isdisjoint(kept)


def test_a_tensor_that_is_stored_wider_than_the_rest_is_not_rounded(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", dtype=BF16), tmp_path / "mixed")
    weights, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    weights[name] = torch.full_like(weights[name], 1 + 2**-20, dtype=torch.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    hf_model, _ = Pretrained.find(str(folder)).load_hf_model("causal")
    assert torch.equal(hf_model.get_parameter(name), weights[name])


@pytest.mark.parametrize(
    "change",
    [lambda w: w.detach().mul_(2), lambda w: w.data.T.mul_(2), lambda w: torch.mul(w, 2, out=w)],
    ids=["detach", "view", "out"],
)
def test_a_change_to_a_compact_weight_is_not_lost(change):
    layer, x = torch.nn.Linear(4, 3, bias=False), torch.ones(1, 4)
    keep_in(layer.weight, storage.Floats.of(torch.ones(3, 4, dtype=BF16)))
    change(layer.weight)
    assert layer(x).tolist() == [[8, 8, 8]] and type(layer.weight) is torch.nn.Parameter


def test_a_compact_weight_moves_to_another_device_as_it_is(tiny):
    hf_model, _ = Pretrained.find(tiny("gpt2", dtype=BF16)).quantized("nf4").load_hf_model("causal")
    weight, before = hf_model.transformer.h[0].mlp.c_fc.weight, sum(map(bytes_of, hf_model.parameters()))
    assert hf_model.to("cpu").transformer.h[0].mlp.c_fc.weight is weight
    moved = weight.to("meta")
    assert is_quantized(moved) and moved.is_meta and moved.stored.device.type == "meta"
    assert sum(map(bytes_of, hf_model.parameters())) == before


@pytest.mark.parametrize("shape", [(200, 128), (70, 33), (3, 7)])
def test_the_quantised_values_are_those_of_bitsandbytes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrix[1] = 0
    even = torch.nn.functional.pad(matrix.flatten(), (0, matrix.numel() % 2))
    nf4 = bnb.dequantize_4bit(*bnb.quantize_4bit(even, blocksize=64, quant_type="nf4"))
    expected = nf4.flatten()[: matrix.numel()].view(shape)
    assert torch.equal(storage.quantized(matrix, "nf4").values(), expected)
    assert (expected - matrix).norm() < 0.12 * matrix.norm()
    int8 = storage.quantized(matrix, "int8").values()
    assert ((int8 - matrix).abs() <= matrix.abs().amax(1, keepdim=True) / 253).all()


@pytest.mark.parametrize(("family", "format"), [("llama", "nf4"), ("gpt2", "int8"), ("bert", "nf4")])
def test_a_quantised_model_computes_with_its_rounded_weights(tiny, family, format):
    small, wide = (build(tiny(family), TASK, "lora", quantize=format)[0] for _ in range(2))
    widen_all(wide)
    torch.testing.assert_close(gradients(small), gradients(wide), atol=1e-5, rtol=1e-3)
    matrices = {name for name, weight in small.backbone.weights().items() if weight.ndim == 2}
    assert compact_names(small) == {name for name in matrices if ".0." in name or ".1." in name}


@pytest.mark.parametrize("format", [None, "int8", "nf4"])
def test_the_header_foretells_the_size_of_the_weights(tiny, format):
    found = Pretrained.find(tiny("llama", dtype=BF16, hidden_size=128)).quantized(format)
    held = sum(map(bytes_of, found.load_hf_model("causal")[0].parameters()))
    assert bytes_when_loaded(found.header(), format) == pytest.approx(held, rel=0.03)


def test_a_model_that_cannot_fit_is_refused_before_it_loads(train, tiny, monkeypatch):
    folder = tiny("llama", dtype=BF16, hidden_size=128)
    room = bytes_when_loaded(Pretrained.find(folder).header(), "nf4")
    monkeypatch.setattr(memory.DeviceMemory, "on", lambda device: memory.DeviceMemory(device, 0, room, room))
    monkeypatch.setattr(Pretrained, "load", None)
    with pytest.raises(UsageError, match=r"needs at least .* would fit: --method lora --quantize nf4 \("):
        train(model=folder, method="full")


@pytest.mark.parametrize(
    "options",
    [
        {"method": None, "precision": "bf16"},
        {"method": "mezo", "lr": 1e-3},
        {"method": "agzo+lora", "lr": 1e-3},
        {"method": "lora", "epsilon": 8},
        {"method": "lora", "simulate_clients": 2},
    ],
    ids=str,
)
def test_a_quantised_run_stays_quantised_and_reloads_so(train, tiny, monkeypatch, options):
    monkeypatch.setattr(storage.Nf4, "values", None)
    run = train(model=tiny("llama", dtype=BF16), quantize="nf4", classes="great,terrible", **options)
    recipe = runs.record(run)["recipe"]
    assert recipe["quantize"] == "nf4" and "lora" in recipe["pieces"]["part"]
    again = gluetune.load(run.path, precision=recipe["precision"]).predict(TEXTS)
    tolerance = 2e-2 if recipe["precision"] == "bf16" else 1e-5
    torch.testing.assert_close(
        runs.probabilities(again), runs.saved_probabilities(run), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_export_has_the_weights_that_the_run_saw(train, tiny, tmp_path, quantize):
    run = train(model=tiny("llama", dtype=BF16), method="lora", lr=3e-2, quantize=quantize)
    gluetune.export(run, format="transformers", out=tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    logits = torch.cat([theirs(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    expected = runs.saved_probabilities(run)
    torch.testing.assert_close(logits.softmax(-1).to(expected), expected, atol=1e-4, rtol=0)
    if quantize:
        with pytest.raises(UsageError, match="only as nf4 rounds it"):
            gluetune.export(run, format="peft", out=tmp_path / "adapter")


def test_a_finished_run_may_be_quantised_if_its_base_was_frozen(train):
    run = train(method="lora")
    plain, rounded = (
        runs.probabilities(gluetune.load(run.path, quantize=each).predict(TEXTS)) for each in (None, "int8")
    )
    assert 0 < (plain - rounded).abs().max() < 0.01
    with pytest.raises(UsageError, match="--quantize cannot be combined with full"):
        gluetune.load(train(out="full").path, quantize="int8").predict(TEXTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "full"}, "quantised weights are frozen"),
        ({"method": "lora+q8bert"}, "quantised once"),
        ({"method": "lora", "precision": "int8"}, "one saves memory"),
        ({"method": "tfidf"}, "needs a pretrained transformer"),
        ({"method": "lora", "quantize": "int4"}, "'int8' or 'nf4'"),
        ({"method": "lora", "family": "falcon"}, "finds no plain linear layers"),
    ],
)
def test_what_cannot_be_quantised_is_refused(train, options, message):
    with pytest.raises(UsageError, match=message):
        train(**{"quantize": "nf4"} | options)


def test_a_warm_start_with_any_method_begins_where_the_quantised_run_ended(train):
    run = train(method="lora", quantize="nf4", lr=1e-2)
    expected = runs.saved_probabilities(run)
    for method in ("lora", "bitfit", "full"):
        continued = train(method=method, init_from=run.path, steps=1, lr=0, out=method)
        recipe = json.loads((continued.path / "run.json").read_text())["recipe"]
        assert recipe["quantize"] == (None if method == "full" else "nf4")
        torch.testing.assert_close(runs.probabilities(gluetune.load(continued.path).predict(TEXTS)), expected)


@pytest.mark.parametrize("answer_by", ["likelihood", "generation"])
def test_a_language_model_is_evaluated_quantised(tiny, reviews, monkeypatch, answer_by):
    used, rows = [], storage.Nf4.rows
    monkeypatch.setattr(storage.Nf4, "values", None)
    monkeypatch.setattr(storage.Nf4, "rows", lambda *given: used.append(True) or rows(*given))
    folder = tiny("llama", dtype=BF16)
    assert gluetune.evaluate(folder, reviews, quantize="nf4", answer_by=answer_by, limit=2).n == 2
    assert used


def test_stochastic_rounding_keeps_updates_that_are_finer_than_fp16():
    torch.manual_seed(0)
    start = torch.tensor([[0.02], [-1.0], [1.0], [0.0]], dtype=FP16).repeat(1, 20_000)
    stored = storage.Updatable.of(start.clone())
    stored.write(..., stored.values())
    assert torch.equal(stored.tensors[0], start)
    updates = torch.tensor([[1e-6], [-2e-5], [-2e-5], [5e-9]])
    assert torch.equal((start + updates).half(), start)
    for _ in range(10):
        stored.write(..., stored.values() + updates)
    torch.testing.assert_close(
        (stored.values() - start).mean(1, keepdim=True), 10 * updates, atol=0, rtol=0.05
    )


@pytest.mark.parametrize("method", ["mezo", "lozo", "lozo-m", "hizoo", "conmezo", "agzo", "fzoo"])
def test_a_zeroth_order_step_in_16_bits_is_the_fp32_step_rounded(tiny, monkeypatch, method):
    monkeypatch.setattr("gluetune.methods.zeroth_order.directions._BLOCK_VALUES", 500)
    monkeypatch.setattr("gluetune.methods.zeroth_order.base._MAX_CACHED_SIZE", 1500)
    moved = []
    for half in (False, True):
        model, recipe = build(
            tiny("llama", dtype=FP16), TASK, method, lr=1e-2, options={method: {"half": half}}
        )
        before = torch.cat([each.flatten().float() for each in model.saved().values()])
        make_step(model, recipe)(model.loss, [batch_of(model, EXAMPLES)], Clock(0, 10))
        moved.append(torch.cat([each.flatten() for each in model.saved().values()]) - before)
    assert 0 < (moved[1] - moved[0]).norm() < 0.05 * moved[0].norm()
    assert compact_names(model) == {name for name, each in model.backbone.weights().items() if each.ndim == 2}


def test_a_run_in_16_bits_is_saved_so_and_loads_anywhere(train, tiny, tmp_path):
    options = {
        "model": tiny("llama", dtype=BF16),
        "method": "lozo+head",
        "lr": 1e-3,
        "options": {"lozo": {"half": True}},
    }
    run, again = train(**options), train(**options, out="again")
    weights = load_file(run.path / "weights.safetensors")
    assert {each.dtype for name, each in weights.items() if "proj" in name} == {FP16}
    torch.testing.assert_close(load_file(again.path / "weights.safetensors"), weights, atol=0, rtol=0)
    expected = runs.saved_probabilities(run)
    torch.testing.assert_close(runs.probabilities(gluetune.load(run.path).predict(TEXTS)), expected)
    continued = train(model=None, init_from=run.path, steps=1, lr=0, out="continued")
    assert (
        load_file(continued.path / "weights.safetensors")["backbone.embed_tokens.weight"].dtype
        == torch.float32
    )
    assert continued.score == run.score
    assert gluetune.export(run, format="transformers", out=tmp_path / "export").agreement == 100


def test_compiling_gets_ordinary_weights_or_is_refused(tiny):
    model, _ = build(tiny("llama", dtype=BF16), TASK, "lora", compile=True)
    assert not compact_names(model)
    with pytest.raises(UsageError, match="--compile"):
        build(tiny("llama", dtype=BF16), TASK, "lora", compile=True, quantize="nf4")


def test_a_large_models_optimiser_state_counts_before_it_loads(train, tiny, monkeypatch):
    folder = tiny("llama", dtype=BF16)
    room = 4 * bytes_when_loaded(Pretrained.find(folder).header(), None)  # Twice its weights in fp32.
    monkeypatch.setattr(memory.DeviceMemory, "on", lambda device: memory.DeviceMemory(device, 0, room, room))
    monkeypatch.setattr(Pretrained, "is_large", True)
    monkeypatch.setattr(Pretrained, "load", None)
    with pytest.raises(UsageError, match=r"would fit: --method lora \("):
        train(model=folder, method="full")
