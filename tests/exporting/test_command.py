"""The check, the card, the folder and the refusals."""

import json
import sys

import pytest
from markdown_it import MarkdownIt

import gluetune
from gluetune import UsageError
from gluetune.exporting import classifier, merging
from tests.exporting.support import table


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def tfidf(tmp_path):
    return gluetune.train(
        write_rows(tmp_path / "rows.jsonl", table("class")), method="tfidf", out=tmp_path / "run"
    )


def test_the_rows_come_from_the_task_then_the_source_then_built_in_texts(cli, tfidf, tmp_path):
    def export(*more):
        status, result = cli(
            "export", tfidf.path, "--format", "onnx", "--out", tmp_path / "out", "--overwrite", *more
        )
        assert (status, result["agreement"]) == (0, 100)
        return result["n"], result["metric"], result["checked_on"]

    bare = write_rows(tmp_path / "bare.jsonl", [{"text": row["text"]} for row in table("class")[:7]])
    assert export("--task", bare)[:2] == (7, None)
    assert export() == (30, "accuracy", "rows (all)")
    (tmp_path / "rows.jsonl").unlink()
    assert export("--limit", 40) == (40, None, "built-in sample texts")


def test_an_export_that_differs_is_warned_of(train, tmp_path, monkeypatch):
    run = train(steps=30, lr=3e-3)
    monkeypatch.setattr(
        classifier, "deciding_layer", lambda model: [-x for x in merging.deciding_layer(model)]
    )
    result = gluetune.export(run, format="transformers", out=tmp_path / "out")
    assert result.agreement == 0
    assert result.export_score == 100 - result.run_score
    assert [warning.code for warning in result.warnings] == ["low_agreement", "lower_score"]
    assert result.warnings[0].message in (tmp_path / "out" / "README.md").read_text()


def test_the_card_has_the_score_and_keeps_names_as_text(tmp_path):
    names = {"one": "<img src=x>", "two": "`` [a](b) `", "three": '{{ 1 }} "*é*"'}
    rows = [row | {"label": names[row["label"]]} for row in table("class")]
    run = gluetune.train(rows, method="tfidf", out=tmp_path / "run")
    assert gluetune.export(run, format="onnx", out=tmp_path / "out", task=rows).agreement == 100
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"{run.score:.2f} (95% interval {run.interval[0]:.2f} to {run.interval[1]:.2f})" in card
    inline = [child for token in MarkdownIt().parse(card) for child in token.children or ()]
    assert set(names.values()) <= {each.content for each in inline if each.type == "code_inline"}
    assert not {"html_inline", "link_open"} & {each.type for each in inline}


def test_only_an_earlier_export_is_replaced_and_only_when_asked(tfidf, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(UsageError, match="is not an export"):
        gluetune.export(tfidf, format="onnx", out=tfidf.path, overwrite=True)
    gluetune.export(tfidf, format="onnx", out=out)
    with pytest.raises(UsageError, match="--overwrite"):
        gluetune.export(tfidf, format="onnx", out=out)
    (out / "notes.txt").write_text("mine")
    gluetune.export(tfidf, format="onnx", quantize="int8", out=out, overwrite=True)
    assert json.loads((out / "gluetune.json").read_text())["quantize"] == "int8"
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("training", "format", "remedy"),
    [
        ({"method": "full"}, "peft", "--format transformers or onnx"),
        ({"method": "full+probe"}, "transformers", "--format onnx"),
        ({"method": "lora+head", "family": "bart"}, "onnx", "--format transformers or peft"),
        ({"task": table("number"), "kind": "number", "family": "llama"}, "transformers", "--format onnx"),
        ({"method": "full+prompted"}, "transformers", "no format"),
        ({"options": {"head.chunks": 2}}, "onnx", "no format"),
    ],
)
def test_a_refusal_names_the_formats_that_fit_and_leaves_nothing(train, tmp_path, training, format, remedy):
    run = train(steps=1, **training)
    with pytest.raises(UsageError, match=f"It can take {remedy}\\."):
        gluetune.export(run, format=format, out=tmp_path / "out")
    assert [entry.name for entry in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("training", "reason"),
    [
        ({"family": "tree-lstm"}, "tree-lstm builds another graph for each text"),
        ({"family": "mv-rnn"}, "mv-rnn builds another graph"),
        ({"family": "mpad"}, "mpad builds another graph"),
        ({"family": "swem"}, "it has no transformer"),
        ({"method": "tfidf", "steps": None}, "it has no transformer"),
        ({"method": "setfit"}, "its head reads the mean"),
    ],
)
def test_a_refusal_gives_the_reason_that_the_method_declares(train, tmp_path, training, reason):
    with pytest.raises(UsageError, match=reason):
        gluetune.export(train(**{"steps": 1} | training), format="transformers", out=tmp_path / "out")


def test_an_adapter_cannot_carry_a_warm_start(train, tmp_path):
    run = train(method="lora", steps=1, init_from=train(out="first", steps=1))
    with pytest.raises(UsageError, match=r"changed the base model.*transformers or onnx"):
        gluetune.export(run, format="peft", out=tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "--format"),
        (["--format", "gguf"], "onnx"),
        (["--format", "peft", "--quantize", "int8"], "--quantize needs --format onnx"),
        (["--format", "onnx"], 'pip install "gluetune[onnx]"'),
    ],
)
def test_mistakes_are_explained(cli, tmp_path, monkeypatch, arguments, remedy):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, result = cli("export", tmp_path, "--out", tmp_path / "out", *arguments)
    assert status == 2
    assert remedy in result["error"]["message"]


def test_marked_spans_are_explained_and_choices_refused(train, made_up_data, tmp_path):
    wic, copa = (train(task, out=task, steps=1, data_dir=made_up_data) for task in ("wic", "copa"))
    result = gluetune.export(wic, format="transformers", out=tmp_path / "out", data_dir=made_up_data)
    assert (result.agreement, result.checked_on) == (100, "superglue/wic (validation)")
    assert "`* word *`" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(UsageError, match="own choices"):
        gluetune.export(copa, format="onnx", out=tmp_path / "other")
