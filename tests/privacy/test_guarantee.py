"""The ε that a run states holds for the model that it saves, and the run keeps nobody's text."""

import json
import random

import pytest

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.cli import run as run_command
from tests.support import runs
from tests.support.tables import codes, messages, with_random_labels, write_csv

CLASSES = "billing,delivery,login"


@pytest.fixture
def private(train):
    def run(rows, **options):
        return train(rows, **{"method": "lora", "epsilon": 3, "classes": CLASSES, "out": "private"} | options)

    return run


def refusal(action, *arguments, **options):
    with pytest.raises(gluetune.UsageError) as error:
        action(*arguments, **options)
    return error.value


@pytest.mark.parametrize("how", ["init_from", "teacher"])
def test_one_row_that_an_upstream_run_saw_is_refused_even_if_declared_public(train, private, how):
    first = train(messages(30), validation=0, out="first")
    second = train(messages(30, start=100), method=None, out="second", **{how: first.path})
    rows = [*messages(30, start=200), messages(1)[0] | {"text": messages(1)[0]["text"].upper()}]
    start = {"init_from": second.path}
    assert refusal(private, rows, **start).code == "not_private"
    assert "ids 30" in refusal(private, rows, public_start=True, **start).message
    assert private(rows[:-1], **start).privacy.epsilon <= 3


def test_a_start_trained_plainly_on_the_same_file_is_refused(train, private, tmp_path):
    table = write_csv(tmp_path / "rows.csv", messages(40))
    assert refusal(private, table, init_from=train(table)).code == "not_private"


@pytest.mark.parametrize("kind", ["format 1", "export", "private"])
def test_a_start_whose_rows_are_unknown_must_be_declared_public(train, private, tmp_path, kind):
    plain = train(messages(30))
    start = {"init_from": plain.path}
    if kind == "format 1":
        (plain.path / "run.json").write_text(
            json.dumps(runs.record(plain) | {"format": 1, "provenance": None})
        )
    elif kind == "export":
        start = {"model": gluetune.export(plain, format="transformers", out=tmp_path / "export").out}
    else:
        start = {"init_from": private(messages(30, start=100), out="between", **start).path}
    assert "--public-start" in refusal(private, messages(30, start=200), **start).message
    assert private(messages(30, start=200), public_start=True, **start).privacy


def test_a_private_start_counts_in_the_stated_epsilon(private, cli):
    first = private(messages(30), out="first")
    second = private(messages(33), init_from=first).privacy
    assert first.privacy.model_epsilon is None
    assert second.epsilon <= 3 < second.model_epsilon == second.total_epsilon < 6


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_private_run_keeps_no_text_and_no_hash(train, private, tmp_path, as_folder):
    rows = [
        row | {"person": f"person-{number}@example.org"}
        for number, row in enumerate(with_random_labels(messages(60)))
    ]
    table = write_csv(tmp_path / "data" / "train.csv", rows[:40])
    validation = write_csv(tmp_path / "data" / "validation.csv", rows[40:])
    start = train(messages(30, start=100))
    given = {} if as_folder else {"validation": 0.3}
    run = private(table.parent if as_folder else table, init_from=start, group="person", **given)
    scores = gluetune.evaluate(run, validation, out=tmp_path / "scores")
    for folder in (run.path, scores.run):
        gluetune.report(folder)
    stored = b"".join(
        file.read_bytes() for name in ("private", "scores") for file in (tmp_path / name).rglob("*.*")
    )
    assert run.n and run.score < 100
    assert not [text for row in rows for text in (row["text"], row["person"]) if text.encode() in stored]
    assert not list(run.path.glob("*hashes*"))


def test_validation_rows_may_not_be_private_training_rows(private, tmp_path):
    shared = messages(1)[0]
    validation = write_csv(
        tmp_path / "v.csv", [*messages(9, start=100), shared | {"text": shared["text"].title()}]
    )
    assert refusal(private, messages(30), validation=validation).code == "not_private"


def test_one_rows_label_does_not_move_other_rows_across_the_split(private):
    rows = messages(60)
    changed = [rows[0] | {"label": "login"}, *rows[1:], *messages(1, start=100)]
    held = [
        {line["id"] for line in runs.lines(run.path / "predictions" / "validation.jsonl")} - {"60"}
        for run in (private(rows, validation=0.3, out="a"), private(changed, validation=0.3, out="b"))
    ]
    assert held[0] == held[1]


@pytest.mark.parametrize("change", [{"text": "the fee is new"}, {"label": "login"}], ids=["text", "label"])
@pytest.mark.parametrize("clients", [None, 2])
def test_resume_refuses_changed_rows(private, change, clients):
    rows = messages(30)
    options = {"resume": True, "checkpoint_every": 1, "simulate_clients": clients}
    if not clients:
        with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
            private(rows, **options)
    else:
        private(rows, **options)
    assert refusal(private, [rows[0] | change, *rows[1:]], **options).code == "other_run"
    resumed = private(rows, **options).privacy
    assert resumed.total_epsilon >= resumed.epsilon - 0.01


def test_private_regression_needs_the_range_and_then_predicts_on_its_scale(private):
    draws = random.Random(0)
    rows = [row | {"label": draws.uniform(2000, 10_000)} for row in messages(30)]
    options = {"classes": None, "kind": "number"}
    assert "--label-range" in refusal(private, rows, **options).message
    run = private(rows, label_range="1000,11000", **options)
    assert 2000 < run.predict(["the fee"])[0].prediction < 10_000
    assert runs.record(run)["task"]["bounds"] == [1000, 11_000]


@pytest.mark.parametrize("bad", ["5", "9,1", "a,b", "1,2,3", "0,inf"])
def test_a_bad_range_is_refused(private, bad):
    assert "--label-range" in refusal(private, messages(30), label_range=bad).message


def test_a_private_run_on_a_table_takes_a_multilingual_model(private, tiny, monkeypatch):
    asked, stand_in = [], Pretrained.find(tiny("bert"))
    monkeypatch.setattr(Pretrained, "find", lambda name, *_, **__: asked.append(name) or stand_in)
    private(messages(30), model=None)
    assert asked == ["FacebookAI/xlm-roberta-base"]


def numbered(rows, start):
    return [row | {"text": f"#{number} {row['text']}"} for number, row in enumerate(rows, start)]


def test_near_copies_count_as_the_same_private_rows(train, private, tmp_path):
    rows = numbered(messages(30), 1000)
    start = train(numbered(messages(30), 5000), validation=0)
    validation = write_csv(tmp_path / "v.csv", numbered(messages(9), 7000))
    assert refusal(private, rows, init_from=start).code == "not_private"
    assert refusal(private, rows, validation=validation).code == "not_private"


def test_a_private_split_keeps_near_copies_on_one_side(private):
    wordings = [row for row in messages(60) if len(row["text"]) > 30]
    run = private(numbered(wordings * 4, 1000), validation=0.3)
    held = [int(line["id"]) for line in runs.lines(run.path / "predictions" / "validation.jsonl")]
    assert len(held) == 4 * len({row % len(wordings) for row in held})


def test_a_classifier_that_another_tool_trained_must_be_declared_public(private, tiny):
    theirs = tiny("bert", labels=tuple(CLASSES.split(",")))
    assert "--public-start" in refusal(private, messages(30), model=theirs).message
    assert private(messages(30), model=theirs, public_start=True).privacy


def test_the_total_remembers_the_runs_before_a_row_was_appended(private):
    first, second = (private(messages(count), out=str(count)).privacy for count in (30, 31))
    assert second.total_epsilon > first.total_epsilon + 0.3
    unrelated = private(messages(30, start=100)).privacy
    assert unrelated.total_epsilon == pytest.approx(unrelated.epsilon)


def test_an_ensemble_states_what_its_members_spent_together(train, private, tmp_path, capsys):
    validation = write_csv(tmp_path / "v.csv", with_random_labels(messages(20, start=100)))
    members = [private(messages(30), validation=validation, out=name) for name in "ab"]
    assert (
        run_command(["ensemble", *(str(run.path) for run in members), "--out", str(tmp_path / "both")]) == 0
    )
    both = gluetune.load(tmp_path / "both")
    assert f"ε = {both.privacy.model_epsilon:.2f}" in capsys.readouterr().out
    assert both.privacy.model_epsilon == pytest.approx(members[1].privacy.total_epsilon)
    scores = tmp_path / "scores"
    gluetune.evaluate(both, validation, out=scores)
    assert gluetune.compare(scores).arms[0].cost.epsilon == both.privacy.model_epsilon
    assert not any(line.get("fields") for line in runs.lines(scores / "predictions" / "all.jsonl"))
    mixed = gluetune.ensemble(members[0], train(messages(30), validation=validation), out=tmp_path / "mixed")
    assert mixed.privacy is None and "not_private" in codes(mixed)


def test_a_private_runs_score_on_a_table_is_marked_as_unchecked(private):
    scored = gluetune.evaluate(private(messages(30)), messages(30))
    assert scored.leak == 0 and "leak_unchecked" in codes(scored)  # A count would tell who was in the table.


def test_a_report_quotes_no_text_that_an_older_private_run_kept(private, tmp_path):
    validation = write_csv(tmp_path / "v.csv", with_random_labels(messages(20, start=100)))
    run = private(messages(30), validation=validation)
    predictions = run.path / "predictions" / "validation.jsonl"
    lines = [json.dumps(line | {"fields": {"text": "a diagnosis"}}) for line in runs.lines(predictions)]
    predictions.write_text("\n".join(lines) + "\n")
    assert run.score < 100 and "a diagnosis" not in gluetune.report(run).read_text("utf-8")


def test_a_range_in_another_unit_is_refused(private):
    rows = [row | {"label": 2000.5 + 100 * number} for number, row in enumerate(messages(30))]
    options = {"classes": None, "kind": "number"}
    assert "Most labels lie outside" in refusal(private, rows, label_range="2,10", **options).message
    assert private(rows, label_range="2500,4500", **options).privacy
