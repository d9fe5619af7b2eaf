"""The transformers and peft formats."""

import pytest
import transformers

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.pipeline.opening import open_model
from gluetune.recipes.arguments import Runtime
from tests.exporting.support import PAIRS, TEXTS, assert_same, card_predict, table, unsettle


@pytest.mark.parametrize(
    ("format", "family", "sites"),
    [
        ("transformers", "roberta", "query,value"),
        ("transformers", "gpt2", "query,value"),
        ("peft", "bert", "query,value"),  # The checkpoint lacks its pooler.
        ("peft", "distilbert", "query,ffn_in"),
        ("peft", "modernbert", "value,query,ffn_out"),
        ("peft", "gpt2", "query,value,attention_out"),
        ("peft", "llama", "key"),
    ],
)
def test_a_lora_run_keeps_its_probabilities(train, tmp_path, monkeypatch, format, family, sites):
    trained = train(
        table("class"), family, method="lora", steps=1, max_length=24, options={"lora.sites": sites}
    )
    run = unsettle(trained, offsets=False)
    result = gluetune.export(run, format=format, out=tmp_path / "out", limit=8)
    assert result.agreement == 100
    assert not [file for file in (tmp_path / "out").iterdir() if file.suffix in (".bin", ".pt", ".pkl")]
    expected = gluetune.load(run).predict(TEXTS)
    assert_same(card_predict(tmp_path / "out", monkeypatch)(TEXTS), expected)


@pytest.mark.parametrize("kind", ["class", "multilabel", "number"])
def test_pipeline_decides_as_the_run_does(train, tmp_path, kind):
    rows = table(kind, paired=True)
    run = unsettle(train(rows, kind=kind, steps=1, max_length=24))
    result = gluetune.export(run, format="transformers", out=tmp_path / "out", task=rows)
    assert (result.agreement, result.n) == (100, 30)
    assert result.export_score == pytest.approx(result.run_score)

    classify = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    inputs = [{"text": first.strip(), "text_pair": second} for first, second in PAIRS]
    answers = classify(inputs, top_k=None, truncation=True, batch_size=4)
    for answer, expected in zip(answers, gluetune.load(run).predict(PAIRS), strict=True):
        if kind == "number":
            assert answer[0]["score"] == pytest.approx(expected.prediction, abs=1e-4)
        elif kind == "class":
            assert answer[0]["label"] == expected.prediction
        else:
            assert {each["label"] for each in answer if each["score"] > 0.5} == set(expected.prediction)


def test_a_decoder_without_a_pad_token_gets_one(train, tiny, tmp_path, monkeypatch):
    model = tiny("gpt2", pad_token_id=None)
    transformers.AutoTokenizer.from_pretrained(model, pad_token=None).save_pretrained(model)
    run = train(model=model, steps=1, max_length=24)
    gluetune.export(run, format="transformers", out=tmp_path / "out")
    assert_same(card_predict(tmp_path / "out", monkeypatch)(TEXTS), run.predict(TEXTS))


def test_an_adapter_replaces_the_head_of_a_classifier(train, tiny, tmp_path, monkeypatch):
    model = tiny("roberta", labels=("a", "b", "c", "d"))
    run = unsettle(train(table("number"), model=model, method="lora", kind="number", steps=1, max_length=24))
    gluetune.export(run, format="peft", out=tmp_path / "out", limit=8)
    assert_same(card_predict(tmp_path / "out", monkeypatch)(TEXTS), gluetune.load(run).predict(TEXTS))


@pytest.mark.parametrize(
    ("asked", "is_large", "expected"),
    [("auto", False, "fp32"), ("bf16", False, "bf16"), ("auto", True, "bf16")],
)
def test_an_export_answers_in_fp32_even_where_bf16_is_fast(
    train, tmp_path, monkeypatch, asked, is_large, expected
):
    gluetune.export(train(table("class"), steps=1), format="transformers", out=tmp_path / "out", limit=8)
    monkeypatch.setattr("gluetune.training.precision.bf16_is_fast", lambda device: True)
    monkeypatch.setattr(Pretrained, "is_large", is_large)
    opened = open_model(tmp_path / "out", Runtime(precision=asked), {})
    assert opened.predictor(opened.table_task).recipe.precision == expected
