"""`evaluate`, `predict` and `score` on runs and on checkpoints that were trained elsewhere."""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import gluetune
from gluetune import UsageError
from tests.support.hub_server import serving_hub
from tests.support.tiny import save_model

NLI = ("entailment", "neutral", "contradiction")


def probabilities(model, task, data, **options):
    rows = gluetune.predict(model, task, data_dir=data, precision="fp32", **options).rows
    return [row["probabilities"] for row in rows]


def test_labels_meet_by_name_in_any_case_and_order(tiny, made_up_data):
    plain = probabilities(tiny("bert", labels=NLI), "mnli", made_up_data)
    shouted = probabilities(
        tiny("bert", labels=("CONTRADICTION", "NEUTRAL", "ENTAILMENT")), "mnli", made_up_data
    )
    assert [row["entailment"] for row in shouted] == [row["contradiction"] for row in plain]


def test_unnamed_labels_need_classes(tiny, made_up_data):
    unnamed = tiny("bert", labels=("LABEL_0", "LABEL_1", "LABEL_2"))
    with pytest.raises(UsageError, match="--classes"):
        gluetune.evaluate(unnamed, "mnli", data_dir=made_up_data)
    named = probabilities(unnamed, "mnli", made_up_data, classes=",".join(NLI))
    assert named == probabilities(tiny("bert", labels=NLI), "mnli", made_up_data)


def test_a_three_way_run_answers_two_way_diagnostics_by_category(train, made_up_data):
    run = train("mnli", data_dir=made_up_data)
    three, two = (probabilities(run, task, made_up_data)[0] for task in ("glue/ax", "superglue/axb"))
    assert two["not_entailment"] == pytest.approx(three["neutral"] + three["contradiction"])
    assert "logic" in gluetune.evaluate(run, "axb", data_dir=made_up_data).by


@pytest.mark.parametrize(
    ("labels", "task", "options", "code"),
    [
        (None, "sst2", {}, "not_a_classifier"),
        (("ham", "spam"), "sst2", {}, "wrong_labels"),
        (NLI, "stsb", {}, "wrong_task"),
        (NLI, "mnli", {"split": "test"}, "unlabelled_split"),
        (NLI, "mnli", {"max_length": 9999}, "bad_option"),
    ],
)
def test_evaluate_refuses(tiny, made_up_data, labels, task, options, code):
    with pytest.raises(UsageError) as refusal:
        gluetune.evaluate(tiny("bert", labels=labels), task, data_dir=made_up_data, **options)
    assert refusal.value.code == code


def test_t5_is_evaluated_through_its_prompts(train, tiny, made_up_data):
    direct = gluetune.evaluate(tiny("t5"), "stsb", data_dir=made_up_data, precision="fp32")
    assert direct.metrics == train("stsb", family="t5", method="zero-shot", data_dir=made_up_data).metrics


@pytest.mark.parametrize(
    ("task", "suffix"),
    [
        ("mnli", "csv"),
        ("stsb", "jsonl"),
        ("record", "xlsx"),
        ("multirc", "parquet"),
        ("copa", "tsv"),
        ("wsc", "json"),
    ],
)
def test_train_evaluate_and_score_of_predict_agree(train, made_up_data, tmp_path, task, suffix):
    run = train(task, data_dir=made_up_data)
    gluetune.predict(run, task, data_dir=made_up_data, out=tmp_path / f"out.{suffix}")
    scored = gluetune.score(task, tmp_path / f"out.{suffix}", data_dir=made_up_data, out=tmp_path / "scored")
    assert scored.metrics == pytest.approx(run.metrics)
    assert gluetune.evaluate(run, task, data_dir=made_up_data).metrics == pytest.approx(run.metrics)
    with pytest.raises(UsageError, match="no model"):
        gluetune.load(tmp_path / "scored")


def test_a_suite_is_scored_from_a_folder_of_predictions(train, made_up_data, tmp_path):
    from gluetune.tasks.catalog import SUITES

    scores = []
    for benchmark in SUITES["superglue"].benchmarks:
        run = train(benchmark.name, out=benchmark.title, data_dir=made_up_data, steps=0)
        gluetune.predict(
            run, benchmark.name, data_dir=made_up_data, out=tmp_path / "all" / f"{benchmark.title}.csv"
        )
        scores.append(run.score)
    result = gluetune.score("superglue", tmp_path / "all", data_dir=made_up_data)
    assert result.score == pytest.approx(sum(scores) / 8) and result.partial


def test_predict_keeps_every_row_and_column_in_order(train, tmp_path):
    source = tmp_path / "new.csv"
    source.write_text("prediction,text\nold,=good\nolder,\noldest,bad\n")
    gluetune.predict(train(), source, out=tmp_path / "out.csv", top_k=2)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0]) == [
        "id",
        "input_prediction",
        "text",
        "prediction",
        "confidence",
        "prediction_2",
        "confidence_2",
    ]
    assert [(row["input_prediction"], row["text"]) for row in rows] == [
        ("old", "'=good"),
        ("older", ""),
        ("oldest", "bad"),
    ]


def test_a_limit_marks_the_score_as_partial_and_out_never_replaces_the_model(train, reviews):
    run = train()
    result = gluetune.evaluate(run, reviews, limit=3)
    assert (result.n, result.partial) == (3, True)
    with pytest.raises(UsageError, match="would replace"):
        gluetune.evaluate(run, reviews, out=run.path, overwrite=True)


def test_a_pickle_of_tensors_needs_no_flag(train, tmp_path):
    folder = tmp_path / "pickled"
    save_model(folder, "bert")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert train(model=folder).n == 8


def test_a_models_own_code_does_not_run_unasked(train, tiny, tmp_path):
    folder = shutil.copytree(tiny("bert"), tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(UsageError, match="--trust-remote-code"):
        train(model=folder)
    assert not (tmp_path / "ran").exists()


def test_a_changed_base_model_is_noticed(train, tmp_path):
    run = train(model=save_model(tmp_path / "base", "bert"), method="lora")
    save_model(tmp_path / "base", "bert", initializer_range=0.3)
    with pytest.raises(UsageError, match="has other weights"):
        gluetune.load(run).predict(["good"])


def test_a_prompt_needs_the_language_model_head(train, tiny):
    with pytest.raises(UsageError, match="without its language-model head"):
        train(model=tiny("bert", labels=("a", "b")), method="zero-shot")


def test_an_unknown_model_and_an_unreachable_hub_are_told_apart(train, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client waits between its retries.
    with serving_hub(tmp_path / "cache") as hub:
        with pytest.raises(UsageError, match="Did you mean FacebookAI/roberta-base"):
            train(model="FacebookAI/roberta-bsae")
        hub.stop()
        with pytest.raises(UsageError, match="Check the network"):
            train(model="FacebookAI/roberta-base")


@pytest.mark.parametrize("name", ["classifier.weight", "bert.encoder.layer.0.output.dense.weight"])
@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 3)])
def test_a_checkpoint_with_a_missing_or_misshapen_weight_is_refused(reviews, tmp_path, name, replacement):
    save_model(tmp_path, "bert", labels=("great", "terrible"))
    weights = load_file(tmp_path / "model.safetensors") | {name: replacement}
    save_file(
        {key: value.clone() for key, value in weights.items() if value is not None},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(UsageError, match=name):
        gluetune.evaluate(tmp_path, reviews)


def test_score_reads_predictions_for_rows_that_it_must_skip_and_repeated_ids_are_kept(train, tmp_path):
    source = tmp_path / "messy.csv"
    source.write_text("id,text,label\n0,good film,great\n7,,great\n7,bad meal,\n9,dull book,terrible\n")
    run = train()
    assert [row["input_id"] for row in gluetune.predict(run, source).rows] == ["0", "7", "7", "9"]
    gluetune.predict(run, source, out=tmp_path / "out.csv")
    assert gluetune.score(source, tmp_path / "out.csv").n == 2


def test_the_runner_up_differs_from_a_prediction_that_class_weights_chose(train, reviews):
    run = train()
    path = run.path / "weights.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    save_file(weights | {"readout.answer.offsets": torch.tensor([0.0, 1e3])}, path)
    rows = gluetune.predict(run, reviews, top_k=2).rows
    assert {(row["prediction"], row["prediction_2"]) for row in rows} == {("terrible", "great")}
    assert len(run.predict(["good", None, float("nan")])) == 3


@pytest.mark.parametrize("rows", [["good", "bad \ud83d"], [{"text": "good"}, {"text": "bad \udc00"}]])
def test_half_of_a_character_is_refused_with_its_row(train, rows):
    with pytest.raises(UsageError, match="2 has half of a character"):
        train(steps=1).predict(rows)
