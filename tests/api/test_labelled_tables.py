"""What the commands make of a table's classes: the positive one, numbered ones and unknown ones."""

import json

import pytest

import gluetune
from gluetune import board
from gluetune.cli import run as command
from gluetune.errors import UsageError
from gluetune.pipeline.splits import split_tasks
from gluetune.recipes.arguments import TrainArguments
from gluetune.sites.local_data import LocalData, SitePolicy
from tests.support.forms import CASES, TEXTS, table, write_csv, write_lines

FRAUD = CASES / "fraud.csv"
NUMBERED = {"classes": "billing,delivery,login,repair"}


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    return gluetune.train(FRAUD, method="tfidf", metric="f1", out=tmp_path_factory.mktemp("fraud") / "run")


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    out = tmp_path_factory.mktemp("numbered") / "run"
    return gluetune.train(CASES / "numbered-train.csv", method="tfidf", out=out, **NUMBERED)


@pytest.fixture
def new_rows(tmp_path):
    """Return a file of rows that no run has learned, of which a third are fraud."""
    return write_csv(tmp_path / "fraud.csv", table(text=TEXTS, label=["fraud", "legit", "legit"]))


def test_f1_is_that_of_the_rarer_class_and_says_so(tmp_path, capsys):
    predictions = write_lines(tmp_path / "p.csv", ["id,prediction", *(f"{n},legit" for n in range(200))])
    assert (
        gluetune.score(FRAUD, predictions, metric="f1").to_json().items()
        >= {"positive": "fraud", "score": 0}.items()
    )
    assert command(["score", str(FRAUD), str(predictions), "--metric", "f1", "--positive", "legit"]) == 0
    printed = capsys.readouterr().out
    assert "f1 94.74" in printed and "positive class, for precision, recall and f1, is legit" in printed


def test_a_run_keeps_its_positive_class(fraud, new_rows):
    assert (
        fraud.positive
        == gluetune.load(fraud.run).positive
        == gluetune.evaluate(fraud.run, new_rows).positive
        == "fraud"
    )
    assert gluetune.evaluate(fraud.run, new_rows, positive="legit").positive == "legit"
    with pytest.raises(UsageError, match="started with --positive fraud"):
        gluetune.train(FRAUD, method="tfidf", metric="f1", positive="legit", out=fraud.run, resume=True)


def test_reports_and_comparisons_name_the_positive_class(fraud, tmp_path, capsys):
    gluetune.report(fraud.run, out=tmp_path / "report.html")
    assert "precision, recall and f1, is <bdi>fraud</bdi>" in (tmp_path / "report.html").read_text()
    assert command(["compare", fraud.run, "--out", str(tmp_path / "table.csv")]) == 0
    assert "f1, positive class fraud" in capsys.readouterr().out
    assert ",f1,fraud," in (tmp_path / "table.csv").read_text()


def test_an_export_names_the_positive_class(fraud, tmp_path):
    assert gluetune.export(fraud.run, format="onnx", out=tmp_path / "export").positive == "fraud"
    assert "recall and F1: `fraud`" in (tmp_path / "export" / "README.md").read_text()


def test_a_board_names_the_positive_class_and_tells_entrants(tmp_path):
    (task,) = board.create(tmp_path / "board", FRAUD, metric="f1").tasks
    assert (task.positive, task.train_options.endswith("--positive fraud")) == ("fraud", True)
    stored_before = json.loads(task.model_dump_json(exclude={"positive"}))
    assert type(task).model_validate(stored_before).positive == "legit"


@pytest.mark.parametrize("options", [{}, NUMBERED])
def test_a_run_remembers_its_numbering(numbered, options):
    assert gluetune.evaluate(numbered.run, CASES / "numbered-new.csv", **options).score > 90


def test_an_unknown_class_counts_as_wrong(numbered, tmp_path):
    rows = [{"text": f"the parcel never came, case {n}", "label": "delivery"} for n in range(3)]
    result = gluetune.evaluate(
        numbered.run, [*rows, {"text": "a parcel", "label": "praise"}], out=tmp_path / "run"
    )
    assert (result.score, result.n, result.warnings[0].code) == (75, 4, "unknown_label")
    gluetune.report(tmp_path / "run", out=tmp_path / "report.html")
    assert "praise" in (tmp_path / "report.html").read_text()


def test_a_private_run_keeps_no_numbering(train, tmp_path):
    train(table(text=TEXTS, label=[17, 4242]), classes="17=a,4242=b", epsilon=8, steps=1)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["task"]["reading"]["numbering"] == {}


def private_labels(rows, classes):
    args = TrainArguments(epsilon=8)
    (division,) = split_tasks([rows], args, {"classes": classes}, takes_steps=True)
    return [row.label for row in division.training.examples]


def site_labels(rows, classes):
    return [row.label for row in LocalData.read(rows, SitePolicy(), {"classes": classes}).examples]


@pytest.mark.parametrize("labels", [private_labels, site_labels])
def test_the_labels_that_occur_do_not_decide_what_a_private_number_means(labels):
    for numbers in ([1], [1, 2], [1, 0], [1, 0, 2]):
        assert labels(table(text=TEXTS, label=numbers), "a,b,c")[0] == "b"
        assert labels(table(text=TEXTS, label=[n + 1 for n in numbers]), "1=a,2=b,3=c")[0] == "b"
    assert labels(table(text=TEXTS, label=[1, 2]), "1,2,3")[0] == "1"
    for numbers in ([1, 2, 3], [0, 2, 4], [0, 1, -1]):
        with pytest.raises(UsageError, match="give every class its number"):
            labels(table(text=TEXTS, label=numbers), "a,b,c")


def test_predict_reports_an_assumed_encoding(numbered):
    assert "assumed_encoding" in [
        each.code for each in gluetune.predict(numbered.run, CASES / "one-bad-byte.csv").warnings
    ]


@pytest.mark.parametrize("name", ["label-studio.json", "fasttext.txt", "prodigy.jsonl", "folder-per-class"])
def test_score_takes_what_predict_writes_for_a_tools_export(tmp_path, name):
    run = gluetune.train(CASES / name, method="tfidf", out=tmp_path / "run")
    gluetune.predict(run.run, CASES / name, out=tmp_path / "answers.csv")
    assert gluetune.score(CASES / name, tmp_path / "answers.csv").score > 70
