"""Which formats the parameter-efficient methods can take."""

import pytest

import gluetune
from tests.exporting.support import TEXTS, assert_same, card_predict, table, unsettle


@pytest.mark.parametrize(
    ("method", "family", "format"),
    [
        ("bitfit", "bert", "transformers"),
        ("bitfit", "gpt2", "transformers"),
        ("peft", "gpt2", "transformers"),
        ("peft", "bert", "transformers"),
    ],
)
def test_what_merges_keeps_its_probabilities(train, tmp_path, monkeypatch, method, family, format):
    run = unsettle(train(table("class"), family, method=method, steps=1, max_length=24), offsets=False)
    assert gluetune.export(run, format=format, out=tmp_path / "out", limit=8).agreement == 100
    assert_same(card_predict(tmp_path / "out", monkeypatch)(TEXTS), gluetune.load(run).predict(TEXTS))


@pytest.mark.parametrize(
    ("method", "family", "format", "message"),
    [
        ("adapter", "bert", "peft", "adapter adds.*no format"),
        ("adamix", "bert", "onnx", "adamix adds.*no format"),
        ("prompt-tuning", "bert", "transformers", "prompt-tuning adds.*no format"),
        ("bitfit", "llama", "transformers", "bitfit adds.*no format"),
        ("bitfit", "bert", "peft", "--method lora.*transformers or onnx"),
        ("bitfit+lora", "bert", "peft", "changed the base model.*transformers or onnx"),
        ("peft+lora", "bert", "peft", "changed the base model.*transformers or onnx"),
    ],
)
def test_a_refusal_offers_only_formats_that_work(train, tmp_path, method, family, format, message):
    run = train(family=family, method=method, steps=1)
    with pytest.raises(gluetune.UsageError, match=message):
        gluetune.export(run, format=format, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_lora_of_a_cut_student_is_no_adapter_for_the_whole_model(train, tiny, tmp_path):
    run = train(
        method="layer-cut+lora", teacher=tiny("bert", labels=("great", "terrible")), model=None, steps=1
    )
    with pytest.raises(gluetune.UsageError, match="with all its blocks"):
        gluetune.export(run, format="peft", out=tmp_path / "export")
