"""An export answers a row the same in any batch, and gives a blank row no answer."""

import pytest

import gluetune
from tests.exporting.support import TEXTS, assert_same, card_predict, table, unsettle


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("cnn", "full"),
        ("lstm", "full"),
        *(
            pytest.param(family, method, marks=pytest.mark.grid)
            for family, method in [
                ("bert", "full"),
                ("bert", "q8bert"),
                ("gpt2", "full"),
                ("deberta-v2", "full"),
                ("dmn", "full"),
            ]
        ),
    ],
)
def test_int8_does_not_depend_on_the_batch(train, tiny, tmp_path, monkeypatch, family, method):
    model = {"model": tiny(family, num_hidden_layers=1)} if family == "bert" else {}
    run = unsettle(train(table("class"), family, method=method, steps=1, max_length=24, **model))
    gluetune.export(run, format="onnx", quantize="int8", out=tmp_path / "out", limit=4)
    predict = card_predict(tmp_path / "out", monkeypatch)
    for text, answer, exact in zip(TEXTS, predict(TEXTS), gluetune.load(run).predict(TEXTS), strict=True):
        assert predict([text])[0]["probabilities"] == pytest.approx(answer["probabilities"], abs=1e-6)
        assert answer["probabilities"] == pytest.approx(exact.probabilities, abs=0.05)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("fnet", "transformers"),
        ("nystromformer", "transformers"),
        ("xlnet", "transformers"),
        ("big_bird", "peft"),
        pytest.param("nystromformer", "onnx", marks=pytest.mark.grid),
    ],
)
def test_a_model_that_padding_would_reach_is_padded_as_in_its_run(
    train, tmp_path, monkeypatch, family, format
):
    method = "lora" if format == "peft" else "full"
    run = unsettle(train(table("class"), family, method=method, steps=1, max_length=24), offsets=False)
    gluetune.export(run, format=format, out=tmp_path / "out", limit=4)
    predict, expected = card_predict(tmp_path / "out", monkeypatch), gluetune.load(run).predict(TEXTS)
    assert_same(predict(TEXTS), expected)
    assert_same(predict(TEXTS[:1]), expected[:1])


@pytest.mark.parametrize(
    ("format", "training", "kind", "paired"),
    [
        ("transformers", {"family": "gpt2"}, "class", False),
        ("peft", {"method": "lora"}, "multilabel", True),
        ("onnx", {"method": "tfidf"}, "number", False),
        ("onnx", {"family": "swem"}, "class", True),
    ],
)
def test_a_blank_row_gets_no_answer(train, tmp_path, monkeypatch, format, training, kind, paired):
    run = train(table(kind, paired=paired), kind=kind, **training)
    blanks = [("", ""), (" \t", "\xa0\n"), (None, "")] if paired else ["", " \t\xa0\u200b\n", None]
    filled = ("", "good film") if paired else "good film"
    rows = [blanks[0], filled, *blanks[1:]]
    fields = ("text", "text_pair")
    unlabelled = [
        dict(zip(fields, row if paired else [row], strict=False), id=at) for at, row in enumerate(rows)
    ]
    result = gluetune.export(run, format=format, out=tmp_path / "out", task=unlabelled)
    assert (result.agreement, result.n) == (100, 1)

    predict = card_predict(tmp_path / "out", monkeypatch)
    answers = predict(rows)
    assert [answer["prediction"] is None for answer in answers] == [True, False, True, True]
    assert_same(answers[1:2], run.predict([filled]), probabilities=False)
    assert predict(blanks) == [answers[0]] * 3 and predict([]) == []
