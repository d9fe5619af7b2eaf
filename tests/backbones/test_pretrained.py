"""Fetching and loading a model's files, and what is said when that fails."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

from gluetune import UsageError
from gluetune.backbones.pretrained import Pretrained
from tests.support.hub_server import serving_hub
from tests.support.tiny import SEPARABLE

NAME = "someone/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between huggingface_hub's retries.
    with serving_hub(tmp_path / "cache") as server:
        yield server


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("bert"), tmp_path / "model")


def publish(hub, folder):
    for file in Path(folder).iterdir():
        hub.publish(NAME, file.name, file.read_bytes())


def load(name=NAME, **permissions):
    stock, _ = Pretrained.find(str(name), **permissions).load_stock("masked")
    return stock.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("file", "status", "hubs_code", "code"),
    [
        ("config.json", 404, "", "unknown_model"),
        ("config.json", 404, "EntryNotFound", "unknown_model"),
        ("config.json", 404, "RevisionNotFound", "changed_model"),
        ("config.json", 403, "GatedRepo", "gated_model"),
        ("config.json", 429, "", "hub_unreachable"),
        ("model.safetensors", 503, "", "hub_unreachable"),
        ("model.safetensors", 403, "GatedRepo", "gated_model"),
        ("model.safetensors", 404, "", "no_safe_weights"),
    ],
)
def test_each_refusal_by_the_hub_is_told_for_what_it_is(hub, folder, file, status, hubs_code, code):
    publish(hub, folder)
    hub.refusals[file] = status, hubs_code
    with pytest.raises(UsageError) as caught:
        load()
    assert caught.value.code == code


def test_shards_are_fetched_and_then_load_offline(hub, folder, tmp_path, monkeypatch):
    stock = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    stock.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    publish(hub, tmp_path / "shards")
    assert torch.equal(load(), stock.get_input_embeddings().weight)
    assert sum(name.endswith(".safetensors") for name in hub.downloads) > 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(load(), stock.get_input_embeddings().weight)


def test_a_pickle_on_the_hub_is_not_sent_to_be_converted(hub, folder, monkeypatch):
    expected, asked = load(folder), []
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    publish(hub, folder)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "SAFETENSORS" not in k})
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: asked.append(True))
    assert torch.equal(load(allow_pickle=True), expected)
    assert not asked


@pytest.mark.parametrize(
    ("file", "change"), [("config.json", {"hidden_size": "wide"}), ("tokenizer.json", {"model": 3})]
)
def test_a_damaged_file_is_the_users_to_mend(folder, file, change):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(UsageError, match="cannot be loaded"):
        _ = Pretrained.find(str(folder)).tokenizer


def test_a_tokenizer_may_come_only_as_a_sentencepiece_model(tmp_path):
    from sentencepiece import SentencePieceTrainer

    transformers.AutoConfig.for_model("deberta-v2").save_pretrained(tmp_path)
    SentencePieceTrainer.train(
        sentence_iterator=(row["text"] for row in SEPARABLE),
        model_prefix=str(tmp_path / "spm"),
        vocab_size=40,
        hard_vocab_limit=False,
        pad_id=0,
        unk_id=3,
        minloglevel=2,
    )
    tokenizer, text = Pretrained.find(str(tmp_path)).tokenizer, SEPARABLE[0]["text"]
    assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text
