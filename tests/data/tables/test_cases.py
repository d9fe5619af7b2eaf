"""Small files in the forms that people use. `plain.csv` holds the same rows as a clean table."""

import pytest

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.errors import UsageError
from tests.support.forms import CASES, offered, read

TOPICS = ("billing", "delivery", "login")


@pytest.fixture(scope="module")
def plain():
    return read(CASES / "plain.csv")


@pytest.mark.parametrize(
    ("name", "told"),
    [("label-studio.json", "(Label Studio JSON): text from 'data.text'"), ("fasttext.txt", "(fastText)")],
)
def test_exports_of_the_plain_rows(plain, capsys, name, told):
    task, rows, warnings = read(CASES / name)
    assert (task.kind, task.classes, rows, warnings) == ("class", TOPICS, plain[1], "")
    assert told in capsys.readouterr().err


@pytest.mark.parametrize("name", ["label-studio.json", "fasttext.txt", "doccano.jsonl", "prodigy.jsonl"])
def test_prediction_sees_each_text_and_no_label(plain, name):
    texts = [row.fields["text"] for row, _ in stream_examples(CASES / name, like=plain[0])]
    assert texts == [text for text, _ in plain[1]]


@pytest.mark.parametrize(
    ("name", "count", "warning"),
    [
        ("doccano.jsonl", 56, "left out 4 rows with no label"),
        ("prodigy.jsonl", 30, "left out 30 rows whose answer"),
    ],
)
def test_exports_with_rows_that_have_no_label(plain, name, count, warning):
    task, rows, warnings = read(CASES / name)
    assert (task.kind, task.classes, len(rows)) == ("class", TOPICS, count)
    assert set(rows) <= set(plain[1])
    assert warning in warnings


@pytest.mark.parametrize("name", ["multi-hot.jsonl", "multi-hot.csv"])
def test_vectors_are_the_labels_that_spacy_names(name):
    named, expected, _ = read(CASES / "spacy-cats.jsonl")
    assert (named.kind, named.classes, expected[2][1]) == ("multilabel", TOPICS, TOPICS[:2])
    assert read(CASES / name, classes=TOPICS)[1] == expected
    task, rows, _ = read(CASES / name)
    assert (task.kind, task.classes, rows[2][1]) == ("multilabel", ("0", "1", "2"), ("0", "1"))


@pytest.mark.parametrize("options", [{}, {"classes": "billing,delivery,login,repair"}])
def test_a_task_remembers_its_numbering(options):
    task, _, _ = read(CASES / "numbered-train.csv", classes="billing,delivery,login,repair")
    _, rows, _ = read(CASES / "numbered-new.csv", like=task, **options)
    assert tuple(label for _, label in rows[:3]) == TOPICS


def test_a_sparse_text_is_never_passed_over_for_codes():
    path = CASES / "sparse-text.csv"
    with pytest.raises(UsageError, match=r"'Customer narrative'.*--text"):
        open_dataset(path)
    with pytest.raises(UsageError, match=r"'Product', 'Tags' is the label.*--label"):
        open_dataset(path, text="Customer narrative")
    task, rows, warnings = read(path, text="Customer narrative", label="Product")
    assert (task.classes, len(rows)) == (TOPICS, 60)
    assert "120 rows with no text" in warnings


def test_class_names_with_commas():
    task, rows, _ = read(CASES / "commas-in-names.csv")
    assert (task.kind, len(task.classes), rows[1][1]) == ("class", 4, "Card fees, interest, or other charges")


@pytest.mark.parametrize("cell", ["billing; login", "billing|login", '"billing, login"'])
def test_one_cell_with_two_labels_does_not_decide_the_kind(tmp_path, cell):
    path = tmp_path / "typed.csv"
    path.write_text((CASES / "plain.csv").read_text().replace(",login", f",{cell}", 1))
    with pytest.raises(UsageError, match=r"row 4 has several labels.*--kind") as refusal:
        open_dataset(path)
    followed = [read(path, **options) for options in offered(refusal.value)]
    outcomes = [(task.kind, len(task.classes), len(rows)) for task, rows, _ in followed]
    assert outcomes == [("class", 3, 59), ("multilabel", 3, 60), ("class", 4, 60)]


def test_rows_without_a_consensus_are_left_out():
    task, rows, warnings = read(CASES / "no-consensus.jsonl")
    assert (task.classes, len(rows)) == (("contradiction", "entailment", "neutral"), 54)
    assert "left out 6 rows labelled '-'" in warnings


def test_the_rarer_class_is_the_positive_one():
    assert read(CASES / "fraud.csv")[0].positive_class == "fraud"


def test_an_unusual_separator_is_offered_and_then_remembered(plain):
    with pytest.raises(UsageError, match="--separator") as refusal:
        open_dataset(CASES / "at-sign.txt")
    task, rows, _ = read(CASES / "at-sign.txt", **offered(refusal.value)[0])
    assert rows == [(f"{text} .", label) for text, label in plain[1]]
    streamed = stream_examples(CASES / "at-sign.txt", like=task)
    assert [row.fields["text"] for row, _ in streamed] == [text for text, _ in rows]


def test_a_folder_per_class_and_parallel_files_hold_the_same_rows():
    task, rows, _ = read(CASES / "folder-per-class")
    assert (task.classes, len(rows)) == (("neg", "pos"), 8)
    assert sorted(read(CASES / "parallel-files", classes="neg,pos")[1]) == sorted(rows)


def test_stray_quote_marks_are_named_by_line(tmp_path):
    assert (
        "a quote mark on line 2 opens a cell that runs over 12 lines" in read(CASES / "stray-quotes.csv")[2]
    )
    (tmp_path / "mended.csv").write_text((CASES / "stray-quotes.csv").read_text().replace('"', "", 1))
    _, rows, warnings = read(tmp_path / "mended.csv")
    assert (len(rows), warnings) == (22, "")


def test_one_bad_byte_is_shown_and_can_be_found():
    path = CASES / "one-bad-byte.csv"
    warning = read(path)[2]
    assert "line 2 has 'schÃ¶ne GrÃ¼ÃŸe" in warning
    confirm, find = offered(warning)[0], offered(warning)[-1]
    assert read(path, **confirm)[2] == ""
    with pytest.raises(UsageError, match="line 22 is not utf-8 text"):
        read(path, **find)
    notices = []
    list(stream_examples(path, like=read(CASES / "plain.csv")[0], notices=notices))
    assert [notice.message for notice in notices] == [warning]
