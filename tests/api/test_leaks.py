"""A score is of rows that the model has not learned."""

import json
import random

import pytest

import gluetune
from gluetune import board
from tests.support import runs
from tests.support.tables import codes, messages, with_random_labels, write_csv


@pytest.fixture
def tfidf(tmp_path):
    def train(rows, out="run", **options):
        return gluetune.train(rows, **{"method": "tfidf", "out": tmp_path / out} | options)

    return train


def held_out_texts(run, rows):
    return {
        rows[int(line["id"])]["text"] for line in runs.lines(run.path / "predictions" / "validation.jsonl")
    }


def with_ticket_numbers(rows, copies, spelling="{text} (ticket #{number})"):
    draws = random.Random(1)
    numbered = [
        row | {"text": spelling.format(text=row["text"], number=draws.randrange(10**6))}
        for row in rows
        for _ in range(copies)
    ]
    draws.shuffle(numbered)
    return numbered


def test_evaluate_on_the_training_table_gives_the_held_out_score(tfidf, tmp_path):
    table = write_csv(tmp_path / "rows.csv", with_random_labels(messages(200)))
    run = tfidf(table)
    scored = gluetune.evaluate(run, table)
    assert (scored.n, scored.score, scored.partial) == (run.n, run.score, False)
    assert scored.leak == 200 - run.n and "leak" in codes(scored)


def test_evaluate_refuses_a_table_of_nothing_but_training_rows(tfidf):
    with pytest.raises(gluetune.UsageError, match="trained on all 30"):
        gluetune.evaluate(tfidf(messages(30), validation=0), messages(30))


def test_compare_uses_the_rows_that_no_run_saw(tfidf, tmp_path):
    rows = with_random_labels(messages(300))
    for name, learned in (("few", rows[:30]), ("most", rows[20:220])):
        run = tfidf(learned, out=name, validation=0)
        gluetune.evaluate(run, rows, out=tmp_path / "scores" / name)
    comparison = gluetune.compare(tmp_path / "scores")
    assert [task.n for task in comparison.tasks] == [80] and "leak" in codes(comparison)
    expected = [gluetune.evaluate(tmp_path / name, rows[220:]).score for name in ("few", "most")]
    assert sorted(arm.score for arm in comparison.arms) == pytest.approx(sorted(expected))


@pytest.mark.parametrize("how", ["init_from", "teacher"])
def test_hashes_pass_through_warm_starts_and_teachers_and_outlive_them(train, tmp_path, how):
    first = train(messages(30), validation=0, out="first")
    method = "distill" if how == "teacher" else "full"
    second = train(messages(90, start=10), method=method, out="second", validation=0.5, **{how: first.path})
    assert second.leak > 0 and all(
        int(line["id"]) >= 20 for line in runs.lines(second.path / "predictions/validation.jsonl")
    )
    first.path.rename(tmp_path / "gone")
    scored = gluetune.evaluate(second, messages(10) + messages(12, start=200))
    assert (scored.n, scored.leak) == (12, 10)


def test_an_ensemble_knows_the_rows_of_all_its_members(tfidf, tmp_path):
    validation = write_csv(tmp_path / "validation.csv", messages(60))
    members = [tfidf(messages(20, start), out=str(start), validation=validation) for start in (0, 10)]
    joined = gluetune.ensemble(members, out=tmp_path / "both")
    assert (joined.n, gluetune.evaluate(joined, validation).n) == (30, 30)


def test_a_benchmarks_split_is_scored_whole(train, made_up_data):
    run = train("glue/rte", data_dir=made_up_data)
    scored = gluetune.evaluate(run, "glue/rte", split="train", data_dir=made_up_data)
    assert (scored.n, scored.leak) == (runs.record(run)["data"]["train"]["n"], 0)
    assert "leak" in codes(scored)


@pytest.mark.parametrize("as_folder", [True, False])
@pytest.mark.parametrize(
    "retyped", [str.upper, "  {}\n".format, "\ufeff{}\u200b".format, "{} (ticket INC-7A31)".format]
)
def test_validation_rows_that_repeat_training_rows_are_not_scored(tfidf, tmp_path, as_folder, retyped):
    training = [
        row | {"text": row["text"] + " (ticket 1)" * ("ticket" in retyped(""))} for row in messages(60)
    ]
    repeats = [row | {"text": retyped(row["text"])} for row in messages(40)]
    write_csv(tmp_path / "data" / "train.csv", training)
    validation = write_csv(tmp_path / "data" / "validation.csv", repeats + messages(15, start=100))
    run = tfidf(tmp_path / "data") if as_folder else tfidf(tmp_path / "data/train.csv", validation=validation)
    assert run.n == 15 and run.leak == 40 and "leak" in codes(run)


def test_a_run_whose_validation_rows_all_leak_has_no_score(tfidf, tmp_path):
    table = write_csv(tmp_path / "rows.csv", messages(30))
    run = tfidf(table, validation=table)
    assert (run.score, run.n, run.leak) == (None, 0, 30)


@pytest.mark.parametrize("automatic", [False, True])
def test_copies_that_differ_by_a_ticket_number_stay_on_one_side(tfidf, automatic):
    rows = with_ticket_numbers(with_random_labels(messages(120)), copies=5)
    run = tfidf(rows, method=None, time_limit=0.01) if automatic else tfidf(rows)
    assert run.score < 60 and "no_better_than_majority" in codes(run)


def test_numbers_that_are_the_signal_are_learned_and_scored(tfidf):
    rows = [
        {"text": f"Customer {number} gave the delivery service {stars} stars today", "label": label}
        for number in range(1000, 1100)
        for stars, label in (("1", "bad"), ("5", "good"))
    ]
    run = tfidf(rows)
    assert 25 < run.n < 55 and run.leak == 0 and run.score > 90
    assert gluetune.evaluate(run, rows).n == run.n


@pytest.mark.parametrize("grouped", [False, True])
def test_held_out_rows_stay_held_out_as_a_table_grows_and_is_sorted(tfidf, grouped):
    old = messages(200)
    grown = old + messages(150, start=200)
    shuffled = random.Random(0).sample(grown, len(grown))

    def held(rows, out):
        table = [row | {"group": row["text"].split(" the ")[1]} for row in rows] if grouped else rows
        return held_out_texts(tfidf(table, out=out, group="group" if grouped else None), rows)

    before, after = held(old, "old"), held(grown, "grown")
    assert 25 < len(before) < 55
    assert after & {row["text"] for row in old} == before and held(shuffled, "shuffled") == after


def test_only_a_model_that_may_have_learned_nothing_asks_about_the_label_column(tfidf):
    (warning,) = tfidf(with_random_labels(messages(200))).warnings[-1:]
    assert warning.code == "no_better_than_majority" and "label column" in warning.message
    assert "no_better_than_majority" not in codes(tfidf(messages(200), out="sound"))


def test_a_board_hides_no_row_that_it_also_hands_out(tmp_path):
    write_csv(tmp_path / "data" / "train.csv", messages(60))
    repeats = [row | {"text": row["text"].title()} for row in messages(20)]
    write_csv(tmp_path / "data" / "test.csv", repeats + messages(30, start=100))
    made = board.create(tmp_path / "board", tmp_path / "data")
    assert made.tasks[0].rows == 30 and "leak" in codes(made)


def test_a_run_of_format_1_is_checked_while_its_table_is_there(tfidf, tmp_path):
    table = write_csv(tmp_path / "rows.csv", messages(100))
    run = tfidf(table)
    (run.path / "text-hashes.safetensors").unlink()
    as_format_1(run.path)
    write_csv(table, messages(130))
    assert gluetune.evaluate(run.path, table).n == run.n + 30
    unchecked = gluetune.evaluate(run.path, table.rename(tmp_path / "moved.csv"))
    assert unchecked.n == 130 and "leak_unchecked" in codes(unchecked)


def as_format_1(folder):
    record = json.loads((folder / "run.json").read_text("utf-8"))
    (folder / "run.json").write_text(json.dumps(record | {"format": 1, "provenance": None}))
    return folder


def test_a_student_of_format_1_cannot_vouch_for_its_teachers_rows(train, tfidf, tmp_path):
    table = write_csv(tmp_path / "rows.csv", messages(30, start=100))
    student = train(table, method="distill", teacher=tfidf(messages(30), out="teacher"))
    assert "leak_unchecked" in codes(gluetune.evaluate(as_format_1(student.path), messages(30)))


def test_compare_says_which_scores_were_not_checked(tfidf, tmp_path):
    for name in "ab":
        gluetune.evaluate(tfidf(messages(30), out=name), messages(60), out=tmp_path / "scores" / name)
    assert "leak_unchecked" not in codes(gluetune.compare(tmp_path / "scores"))
    as_format_1(tmp_path / "scores" / "a")
    assert "leak_unchecked" in codes(gluetune.compare(tmp_path / "scores"))
