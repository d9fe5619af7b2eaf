"""Finding the linear layers of families that are not in the table."""

import pytest
import torch
import transformers

import gluetune
from gluetune import UsageError
from gluetune.backbones import families
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.forward import Site
from gluetune.recipes.arguments import TrainArguments
from gluetune.training.defaults import make_recipe
from tests.support import runs
from tests.support.tiny import SEPARABLE, batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
FUSED = [
    ("phi3", {}),
    ("gpt_neox", {}),
    ("bloom", {}),
    ("mpt", {}),
    ("deberta", {}),
    ("gpt_bigcode", {}),
    ("gpt_bigcode", {"multi_query": False}),
    ("falcon", {}),
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
]
KINDS = ("query", "key", "value", "attention_out", "ffn_in", "ffn_gate", "ffn_out", "ffn")


def paths_of(folder):
    backbone = Pretrained.find(folder).load("classifier")
    paths = {module: path for path, module in backbone.hf_model.named_modules()}
    return {site: paths.get(found.module) for kind in KINDS for site, found in backbone.sites(kind).items()}


@pytest.mark.parametrize("family", ["bert", "distilbert", "llama", "mpnet", "deberta-v2"])
def test_it_finds_what_the_table_says(tiny, monkeypatch, family):
    listed = paths_of(tiny(family))
    monkeypatch.delitem(families._FAMILIES, family)
    assert paths_of(tiny(family)) == listed


@pytest.mark.parametrize(("family", "settings"), FUSED)
@torch.no_grad()
def test_each_chunk_of_a_fused_layer_is_what_its_name_says(tiny, family, settings):
    model, _ = build(tiny(family, **settings), TASK)
    batch = batch_of(model, EXAMPLES)

    def scores(**factors):
        def scaled(inner, x, where):
            return factors[where.site.kind] * inner(x)

        return model(batch, edits={Site(kind, 0): scaled for kind in factors}).scores

    # Only the product of query and key counts, and the values reach the output layer linearly.
    assert not torch.allclose(scores(query=4), scores(), atol=1e-6)
    torch.testing.assert_close(scores(query=4, key=0.25), scores(), atol=1e-5, rtol=0)
    torch.testing.assert_close(scores(value=4, attention_out=0.25), scores(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "phi3", "camembert", "mixtral"])
def test_lora_learns_and_reloads(train, family):
    run = train(family=family, method="lora", steps=25, batch_size=8, lr=1e-2)
    assert run.score == 100
    predictions = gluetune.load(run.path).predict([row["text"] for row in SEPARABLE])
    torch.testing.assert_close(runs.probabilities(predictions), runs.saved_probabilities(run))


@pytest.mark.parametrize("family", ["phi3", "gpt_neox"])
@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_lora_on_an_unevenly_fused_layer_is_exported_whole(train, tmp_path, family, format):
    run = train(family=family, method="lora", lr=3e-2)
    gluetune.export(run, format=format, out=tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    logits = torch.cat([theirs(**tokenizer(row["text"], return_tensors="pt")).logits for row in SEPARABLE])
    expected = runs.saved_probabilities(run)
    torch.testing.assert_close(logits.softmax(-1).to(expected), expected, atol=1e-4, rtol=0)


def test_a_pooler_reads_the_first_token_after_a_soft_prompt(tiny):
    model, _ = build(tiny("megatron-bert"), TASK, "prompt-tuning")
    base, seen = model.backbone.hf_model.base_model, {}
    base.encoder.ln.register_forward_hook(lambda _, given, states: seen.update(states=states))
    base.pooler.dense.register_forward_pre_hook(lambda _, given: seen.update(read=given[0]))
    scores_of(model, EXAMPLES[:1])
    assert torch.equal(seen["read"], seen["states"][:, model.num_virtual_tokens])


def test_layers_that_do_not_get_the_tokens_in_order_are_refused(tiny, monkeypatch):
    monkeypatch.delitem(families._FAMILIES, "xlnet")  # Its states are [length, sequences, width].
    with pytest.raises(UsageError, match="adapter cannot reach the linear layers"):
        build(tiny("xlnet"), TASK, "adapter")


def test_a_network_that_cannot_be_reproduced_gets_no_experts(tiny):
    with pytest.raises(UsageError, match="cannot reproduce"):
        build(tiny("mixtral"), TASK, "cosine-moe")


@pytest.mark.parametrize(
    ("method", "part"), [(None, "lora"), ("smart", "lora"), ("prompted", "lora"), ("mezo", "full")]
)
def test_a_large_model_is_not_backpropagated_in_full_by_default(tmp_path, method, part):
    transformers.AutoConfig.for_model("gemma2").save_pretrained(tmp_path)  # It has 2.6B weights.
    found = Pretrained.find(str(tmp_path))
    args = TrainArguments(method=method, max_length=64)
    vars(found)["tokenizer"] = type("Tokenizer", (), {"model_max_length": 64})
    assert make_recipe(args, TASK, 8, found, torch.device("cpu")).names("part") == [part]
