import peft
import pytest
import torch
import transformers

import gluetune
from gluetune.backbones.families import family_of
from gluetune.core.forward import Site
from gluetune.methods.peft import LoraOptions
from gluetune.methods.peft.sites import site_name
from tests.support.parts import t5_scores
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
OPTIONS = {"lora": {"rank": 2, "alpha": 6}}


def with_random_updates(folder, method="lora"):
    model, _ = build(folder, TASK, method, options=OPTIONS)
    torch.manual_seed(0)
    for update in model.parts["lora"].updates.values():
        torch.nn.init.normal_(update.b, std=0.1)
    return model


def test_starts_as_the_backbone_and_first_moves_b(tiny):
    model, _ = build(tiny("bert"), TASK, "lora")
    torch.testing.assert_close(scores_of(model, EXAMPLES), scores_of(build(tiny("bert"), TASK)[0], EXAMPLES))
    model.loss(batch_of(model, EXAMPLES), dropout=0).sum().backward()
    assert all(
        not update.a.grad.any() and update.b.grad.any() for update in model.parts["lora"].updates.values()
    )


@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert", "t5"])
def test_merging_adds_the_scaled_product_and_keeps_the_scores(tiny, family):
    model = with_random_updates(tiny(family))
    query, key = (model.backbone.sites(kind)[Site(kind, 0)] for kind in ("query", "key"))
    update = model.parts["lora"].updates["main_0_query"]
    scores, query_before, key_before = scores_of(model, EXAMPLES), query.weight.clone(), key.weight.clone()
    assert model.parts["lora"].merge(model)
    torch.testing.assert_close(query.weight - query_before, 3 * update.b @ update.a)
    assert torch.equal(key.weight, key_before)
    torch.testing.assert_close(scores_of(model, EXAMPLES), scores, atol=1e-4, rtol=1e-4)


def test_agrees_with_peft_on_the_same_weights(tiny):
    folder = tiny("roberta", labels=TASK.classes)
    ours = with_random_updates(folder)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query", "value"])
    theirs = peft.get_peft_model(
        transformers.AutoModelForSequenceClassification.from_pretrained(folder), config
    )
    for name, update in ours.parts["lora"].updates.items():
        _, layer, kind = name.split("_")
        module = getattr(theirs.roberta.encoder.layer[int(layer)].attention.self, kind)
        module.lora_A.default.weight, module.lora_B.default.weight = update.a, update.b
    texts = [example.fields["text"] for example in EXAMPLES]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    torch.testing.assert_close(
        scores_of(ours, EXAMPLES), theirs.eval()(**inputs).logits, atol=1e-5, rtol=1e-4
    )


def test_agrees_with_peft_on_t5(tiny):
    ours = with_random_updates(tiny("t5"))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q", "v"])
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny("t5"))
    sites, paths = (
        family_of("t5").locate(hf_model),
        {module: path for path, module in hf_model.named_modules()},
    )
    theirs = peft.get_peft_model(hf_model, config).eval()
    for site, projection in sites.items():
        if site.kind in ("query", "value"):
            update, module = (
                ours.parts["lora"].updates[site_name(site)],
                hf_model.get_submodule(paths[projection.module]),
            )
            module.lora_A.default.weight, module.lora_B.default.weight = update.a, update.b
    torch.testing.assert_close(
        scores_of(ours, EXAMPLES), t5_scores(theirs, ours, EXAMPLES), atol=1e-4, rtol=1e-4
    )


def test_a_merged_update_has_its_rank_and_can_be_taken_out_again(tiny):
    model = with_random_updates(tiny("bert"))
    update = model.parts["lora"].updates["main_0_query"]
    before = update.projection.weight.clone()
    model.parts["lora"].merge(model)
    assert torch.linalg.matrix_rank(update.projection.weight - before, atol=1e-5) == 2
    torch.testing.assert_close(update.projection.weight - update.scale * update.b @ update.a, before)


@pytest.mark.parametrize("method", ["lora", "peft"])
@pytest.mark.parametrize(
    ("sites", "hints"),
    [
        ("q_proj", "The layer q_proj corresponds to query."),
        (
            "key, v_proj,up_proj",
            "The layer v_proj corresponds to value. The layer up_proj corresponds to ffn_in.",
        ),
        ("self_attn.o_proj", "The layer self_attn.o_proj corresponds to attention_out."),
        ("c_proj", "The layer c_proj corresponds to attention_out or ffn_out."),
        ("everything", ""),
    ],
)
def test_a_module_name_is_refused_with_its_site_and_the_valid_ones(reviews, tmp_path, method, sites, hints):
    with pytest.raises(gluetune.UsageError) as refusal:
        options = {f"{method}.sites": sites}
        gluetune.train(reviews, model=str(tmp_path), method=method, options=options, out=tmp_path / "run")
    valid = "the valid sites are query, key, value, attention_out, ffn_in, ffn_gate, ffn_out"
    assert refusal.value.code == "bad_option"
    assert refusal.value.message == f"{method}.sites is {sites!r}: {valid}. {hints}".strip()


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "modernbert", "gpt2", "llama", "deberta-v2", "t5", "bart"]
)
def test_the_refusal_knows_the_site_of_every_linear_layer_of_a_family(tiny, family):
    hf_model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tiny(family)))
    paths = {module: path for path, module in hf_model.named_modules()}
    layers = {site: layer for site, layer in family_of(family).locate(hf_model).items() if site.layer == 0}
    assert layers
    for site, layer in layers.items():
        if site.kind not in ("ffn", "scores"):
            with pytest.raises(ValueError, match=f"corresponds to (\\w+ or )*{site.kind}"):
                LoraOptions(sites=paths[layer.module])
