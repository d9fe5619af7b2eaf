"""A sentence encoder's own pooling, dense layer, prefix and length."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import gluetune
from gluetune import UsageError
from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.sentence_encoder import read_encoder
from tests.support import runs
from tests.support.tiny import SEPARABLE, build, separable

TASK, EXAMPLES = separable()
TEXTS = [row["text"] for row in SEPARABLE]
WEIGHT, BIAS = torch.linspace(-3, 3, 16 * 32).sin().view(16, 32) / 4, torch.linspace(-1, 1, 16)


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


@pytest.fixture
def encoder(tiny, tmp_path):
    def save(pooling, family="bert", name="encoder", dense=None, prompts=None):
        folder = shutil.copytree(tiny(family), tmp_path / name)
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
        kinds = [kind for kind in paths if dense or kind != "Dense"]
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": paths[kind]} for kind in kinds]
        write(folder / "modules.json", modules)
        write(folder / "1_Pooling/config.json", pooling)
        write(folder / "sentence_bert_config.json", {"max_seq_length": 40})
        if prompts:
            write(folder / "config_sentence_transformers.json", prompts)
        if dense:
            sizes = {"in_features": 32, "out_features": 16, "bias": True}
            write(
                folder / "2_Dense/config.json",
                sizes | {"activation_function": "torch.nn.modules.activation.Tanh"},
            )
            store = save_file if dense.endswith("safetensors") else torch.save
            store({"linear.weight": WEIGHT, "linear.bias": BIAS}, folder / "2_Dense" / dense)
        return folder

    return save


@pytest.mark.parametrize("name", ["models--intfloat--e5-small-v2/snapshots/0a1b", "intfloat_e5-small-v2"])
def test_a_model_in_a_download_cache_keeps_its_prefix(encoder, name):
    folder = encoder({"pooling_mode": "mean"}, name=name)
    assert read_encoder(Pretrained.find(str(folder))).prefix == "query: "


FIRST = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
DEFAULT_PROMPT = {"prompts": {"query": "good: ", "document": ""}, "default_prompt_name": "query"}
TASK_PROMPT = {"prompts": {"query": "bad: ", "Classification": "fine: "}, "default_prompt_name": None}


@pytest.mark.parametrize(
    ("settings", "prefix", "pool"),
    [
        ({"pooling": FIRST}, "", lambda states: states[0]),
        ({"pooling": FIRST, "family": "mpnet", "dense": "pytorch_model.bin"}, "", lambda states: states[0]),
        (
            {"pooling": {"pooling_mode_mean_tokens": True}, "name": "e5-small-v2"},
            "query: ",
            lambda s: s.mean(0),
        ),
        (
            {"pooling": {"pooling_mode": "mean"}, "prompts": TASK_PROMPT},
            "fine: ",
            lambda states: states.mean(0),
        ),
        (
            {"pooling": {"pooling_mode": "lasttoken"}, "family": "qwen3", "prompts": DEFAULT_PROMPT},
            "good: ",
            lambda states: states[-1],
        ),
    ],
)
@torch.no_grad()
def test_the_features_are_the_encoders_own(encoder, settings, prefix, pool):
    folder = encoder(**settings)
    model, recipe = build(str(folder), TASK, "probe")
    base, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    states = (base(**tokenizer(prefix + text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS)
    expected = torch.stack(list(map(pool, states)))
    if "dense" in settings:
        expected = torch.tanh(expected @ WEIGHT.T + BIAS)
    features = torch.from_numpy(model.readout.features(model, EXAMPLES))
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)
    assert recipe.max_length == 40


def test_the_users_settings_come_first(encoder):
    folder = str(encoder(FIRST, dense="model.safetensors", prompts=DEFAULT_PROMPT))

    def settled(method, max_length=None, **options):
        recipe = build(folder, TASK, method, options={"head": options}, max_length=max_length)[1]
        return *map(recipe.options_of("head").get, ("pooling", "dense", "prefix")), recipe.max_length

    assert settled("probe", pooling="mean") == ("mean", None, None, 258)
    assert settled("probe", 99, prefix="", dense=False) == ("first", False, "", 99)
    assert settled("full") == ("stock", None, None, 258)


@pytest.mark.parametrize(
    ("method", "pooling"),
    [("setfit", FIRST), pytest.param("probe", {"pooling_mode": "lasttoken"}, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_run_reloads_and_exports_with_all_of_it(encoder, train, tmp_path, monkeypatch, method, pooling):
    run = train(model=encoder(pooling, dense="model.safetensors", prompts=DEFAULT_PROMPT), method=method)
    assert runs.record(run)["recipe"]["pieces"]["readout"].popitem()[1]["prefix"] == "good: "
    again = gluetune.load(run.path).predict(TEXTS)
    torch.testing.assert_close(runs.probabilities(again), runs.saved_probabilities(run), atol=1e-5, rtol=0)
    with pytest.raises(UsageError, match="token's hidden state"):
        gluetune.export(run, format="transformers", out=tmp_path / "export")
    gluetune.export(run, format="onnx", out=tmp_path / "export")
    code = (tmp_path / "export/README.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(tmp_path / "export")
    exec(code, card := {})
    exported = [list(row["probabilities"].values()) for row in card["predict"](TEXTS)]
    expected = runs.saved_probabilities(run)
    torch.testing.assert_close(torch.tensor(exported).to(expected), expected, atol=1e-4, rtol=0)


def test_a_step_that_is_not_reproduced_is_named(encoder, caplog):
    folder = encoder({"pooling_mode_max_tokens": True}, dense="model.safetensors")
    options = build(str(folder), TASK, "probe")[1].options_of("head")
    assert "other embeddings" in caplog.text and "max_tokens" in caplog.text
    assert (options["pooling"], options["dense"]) == ("mean", None)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("modules.json", "{"),
        ("modules.json", '[{"type": "Pooling", "path": "../encoder/1_Pooling"}]'),
        ("1_Pooling/config.json", None),
        ("2_Dense/model.safetensors", None),
        (
            "2_Dense/config.json",
            '{"in_features": 32, "out_features": 16, "activation_function": "os.system"}',
        ),
    ],
)
def test_a_damaged_module_is_refused(encoder, file, content):
    folder = encoder(FIRST, dense="model.safetensors")
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UsageError, match=r"modules\.json"):
        build(str(folder), TASK, "probe")


def test_a_decoder_without_a_classification_class_gets_a_head(train):
    run = train(family="granite", method="lora", steps=25, batch_size=8, lr=1e-2)
    assert (run.score, runs.record(run)["recipe"]["pieces"]["readout"]["head"]["pooling"]) == (100, "last")
