import csv
import json
import random
import subprocess
import sys

import pytest

import gluetune
from gluetune import cli
from gluetune.analysis.audit import label_errors
from gluetune.data.tables.writing import write_table
from tests.support.benchmark_files import write_benchmarks
from tests.support.tables import messages, write_csv

TOPICS = {
    "billing": ["invoice", "refund", "charge", "payment", "receipt", "price"],
    "shipping": ["parcel", "courier", "delivery", "tracking", "depot", "van"],
    "account": ["password", "login", "profile", "username", "email", "avatar"],
}


def about(topic, rng):
    return " ".join(rng.sample(TOPICS[topic], 4))


def tickets(n=90, seed=0):
    rng = random.Random(seed)
    topics = [list(TOPICS)[row % 3] for row in range(n)]
    return [{"text": f"{about(topic, rng)} {seed}x{row}", "label": topic} for row, topic in enumerate(topics)]


def folder_of(path, **splits):
    for name, rows in splits.items():
        write_table(path / f"{name}.csv", rows)
    return path


def codes(audit):
    return {warning.code for warning in audit.warnings}


def having(audit, problem):
    return [(row["split"], row["id"]) for row in audit.rows if problem in row["problem"]]


def test_clean_rows_raise_nothing():
    audit = gluetune.check(tickets())
    assert (audit.rows, audit.warnings) == ([], [])


def test_counts_lengths_and_the_majority_baseline():
    rows = [("a b c", "yes"), ("d", "yes"), ("e f", "yes"), ("g h", "no")]
    audit = gluetune.check([{"review": text, "sentiment": label} for text, label in rows])
    split = audit.splits["all"]
    assert (audit.kind, audit.text, audit.label) == ("class", "review", "sentiment")
    assert (split.n, split.labels, split.majority) == (4, {"no": 1, "yes": 3}, 75)
    assert (split.words.min, split.words.median, split.words.max, split.characters.max) == (1, 2, 3, 5)
    assert codes(audit) == {"rare_classes", "not_searched"}


@pytest.mark.parametrize("block", [10_000, 50])
def test_flipped_labels_come_first_with_their_true_label(monkeypatch, block):
    monkeypatch.setattr(label_errors, "_TEXTS_PER_BLOCK", block)
    rows = tickets()
    rows[3]["label"], rows[40]["label"] = "account", "billing"
    found = {row["id"]: row["suggested_label"] for row in gluetune.check(rows).rows}
    assert found == {"3": "billing", "40": "shipping"}


def test_copies_cannot_vouch_for_a_wrong_label():
    rows = tickets()
    rows[0]["label"] = "account"
    audit = gluetune.check(rows + [rows[0]] * 5)
    assert len(having(audit, "wrong_label")) == 6
    assert having(audit, "duplicate") == [("all", str(row)) for row in range(90, 95)]


def test_a_conflict_lists_both_rows_and_doubts_the_wrong_one():
    rows = tickets()
    audit = gluetune.check([*rows, {"text": f" {rows[0]['text'].upper()}", "label": "account"}])
    assert [(row["id"], row["problem"], row["other_id"]) for row in audit.rows] == [
        ("90", ("wrong_label", "conflict", "duplicate"), "0"),
        ("0", ("conflict",), "90"),
    ]
    assert codes(audit) == {"duplicates", "conflicting_labels"}


def test_leaks_are_found_even_into_an_unlabelled_split(tmp_path):
    train = tickets()
    test = [{"text": "new words"}, {"text": train[5]["text"]}]
    audit = gluetune.check(folder_of(tmp_path, train=train, validation=[*tickets(9, 1), train[7]], test=test))
    # Row 7 happens to be a training row with another number at its end.
    assert sorted(having(audit, "leak")) == [("test", "1"), ("validation", "7"), ("validation", "9")]
    assert codes(audit) == {"leak"}
    assert (audit.splits["test"].n, audit.splits["test"].labels, audit.search.texts) == (2, {}, 99)


def test_a_group_on_both_sides_is_a_leak(tmp_path):
    train = [row | {"customer": "ann"} for row in tickets()]
    held = [row | {"customer": name} for row, name in zip(tickets(2, 1), ["bo", "ann"], strict=True)]
    audit = gluetune.check(folder_of(tmp_path, train=train, validation=held), group="customer")
    assert having(audit, "group_leak") == [("validation", "1")]


def test_a_misspelt_label_and_a_class_missing_from_training(tmp_path):
    train = tickets()
    train[0]["label"] = "biling"
    audit = gluetune.check(folder_of(tmp_path, train=train, test=[{"text": "sue", "label": "legal"}]))
    assert [(row["problem"], row["suggested_label"]) for row in audit.rows] == [
        (("typo",), "billing"),
        (("rare_class",), None),
    ]
    assert codes(audit) == {"similar_labels", "rare_classes"}


def test_several_labels_one_missing_and_one_spurious():
    rng = random.Random(0)
    answers = [rng.sample(list(TOPICS), 1 + row % 2) for row in range(150)]
    rows = [{"text": " ".join(about(name, rng) for name in names), "labels": names} for names in answers]
    rows[0]["labels"], rows[1]["labels"] = list(TOPICS), answers[1][:1]
    found = {row["id"]: set(row["suggested_label"]) for row in gluetune.check(rows).rows if row["doubt"]}
    assert found == {"0": set(answers[0]), "1": set(answers[1])}


def test_a_number_far_from_its_prediction():
    rng = random.Random(0)
    level = {"billing": 1010, "shipping": 1050, "account": 1090}
    rows = [{"text": row["text"], "score": level[row["label"]] + rng.uniform(-5, 5)} for row in tickets()]
    rows[0]["score"] = 1088.5
    audit = gluetune.check(rows)
    assert (audit.kind, audit.rows[0]["id"], audit.splits["all"].labels) == ("number", "0", {})
    assert audit.rows[0]["suggested_label"] == pytest.approx(1010, abs=12)


def test_pairs_are_judged_by_how_alike_their_texts_are():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=7)) for _ in range(200)]
    rows = [
        {"text": words[row], "text_pair": words[row + 100 * (row % 2)], "label": ["same", "other"][row % 2]}
        for row in range(100)
    ]
    rows[1]["label"] = "same"
    assert having(gluetune.check(rows), "wrong_label") == [("all", "1")]


def test_labels_that_words_cannot_predict_yield_no_suspects():
    rng = random.Random(0)
    audit = gluetune.check([row | {"label": rng.choice(["yes", "no"])} for row in tickets(300)])
    assert (audit.rows, codes(audit)) == ([], {"weak_search"})


def test_a_small_class_that_cannot_be_learned_is_not_doubted_wholesale():
    rows = tickets(300)
    for row in rows[::10]:
        row["label"] = "urgent"
    assert len(having(gluetune.check(rows), "wrong_label")) < 15


def test_one_class():
    assert "one_class" in codes(gluetune.check([row | {"label": "spam"} for row in tickets()]))


def test_a_sampled_search_says_so_while_other_checks_cover_every_row():
    audit = gluetune.check(tickets() * 2, limit=30)
    assert (audit.search.searched, audit.search.texts, audit.problems["duplicate"]) == (30, 90, 90)
    assert "sampled" in codes(audit)


def test_the_fingerprint_follows_the_rows_and_not_the_file(tmp_path):
    rows = tickets(6)
    paths = [tmp_path / name for name in ("a.csv", "b.xlsx", "c.jsonl", "d.parquet")]
    for path in paths:
        write_table(path, rows)
    (fingerprint,) = {gluetune.check(source).fingerprint for source in [rows, *paths]}
    rows[0]["label"] = "account"
    assert gluetune.check(rows).fingerprint != fingerprint


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    write_benchmarks(folder)
    return folder


@pytest.mark.parametrize("name", ["mnli", "stsb", "copa", "record", "multirc", "wsc", "axg"])
def test_benchmarks(benchmarks, name, capsys):
    assert cli.run(["check", name, "--data-dir", str(benchmarks), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert any(split["labelled"] for split in result["splits"].values())
    assert result["problems"]["group_leak"] == 0


def test_a_benchmark_may_lack_a_split(benchmarks):
    (benchmarks / "glue/RTE/train.tsv").unlink()
    audit = gluetune.check("rte", data_dir=benchmarks)
    assert list(audit.splits) == ["validation", "test"]
    assert "missing_split" in codes(audit)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("copies", [1, 2])
def test_the_sheet_is_written_with_or_without_problems(tmp_path, suffix, copies):
    gluetune.check(tickets(15) * copies, out=tmp_path / f"review.{suffix}")
    assert (tmp_path / f"review.{suffix}").exists()


def test_the_sheet_never_replaces_the_data(tmp_path):
    folder_of(tmp_path, train=tickets(6))
    for source in (tmp_path, tmp_path / "train.csv"):
        with pytest.raises(gluetune.UsageError, match="would replace"):
            gluetune.check(source, out=tmp_path / "train.csv")


def test_the_command_keeps_text_as_text_and_needs_no_torch(tmp_path):
    rows = tickets()
    rows[0] = {"text": f"=\x1b[2J {rows[0]['text']}", "label": "account"}
    write_table(tmp_path / "rows.jsonl", rows)
    script = "import sys, gluetune.cli as cli; sys.exit(cli.run(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "check", "rows.jsonl", "--out", "review.csv"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "[2J" in shown
    assert "\x1b" not in shown
    (line,) = csv.DictReader((tmp_path / "review.csv").read_text().splitlines())
    assert (line["text"], line["problem"]) == (f"'{rows[0]['text']}", "wrong_label")


def test_a_copy_with_another_ticket_number_is_a_leak(tmp_path):
    for split, rows, number in (("train", messages(30), 17), ("validation", messages(12, start=28), 4021)):
        write_csv(tmp_path / f"{split}.csv", [row | {"text": f"{row['text']} #{number}"} for row in rows])
    assert gluetune.check(tmp_path).problems["leak"] == 2
