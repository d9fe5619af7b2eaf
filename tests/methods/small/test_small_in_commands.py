"""The small models and the treebank in the other commands."""

import pytest

import gluetune
from gluetune import board
from tests.data.test_treebank import write
from tests.support import runs


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"cnn.filters": 5}, "has shape"), ({"vectors.source": "x.txt"}, "other word vectors")],
)
def test_a_warm_start_that_does_not_fit_is_refused(train, reviews, tmp_path, options, cause):
    with pytest.raises(gluetune.UsageError, match=f"does not fit this model: .*{cause}"):
        gluetune.train(reviews, init_from=train(family="cnn"), options=options, out=tmp_path / "second")


def test_a_warm_start_keeps_its_model_and_its_options_whatever_the_method_would_bring(
    train, reviews, tmp_path
):
    first = train(family="cnn-rnf", options={"vectors": {"trains": True}})
    second = gluetune.train(reviews, init_from=first, method="logic-rules", steps=1, out=tmp_path / "second")
    assert (
        second.model == "cnn-rnf" and runs.record(second)["recipe"]["pieces"]["vectors"]["vectors"]["trains"]
    )


def test_a_tree_model_says_so_whenever_it_answers_rows_with_no_parse(train, tmp_path):
    run = train("sst/binary", "tree-lstm", data_dir=write(tmp_path))
    rows = [{"sentence": "a new and fine film", "label": "positive"}]
    for result in (gluetune.predict(run, rows), gluetune.evaluate(run, rows)):
        assert "balanced_trees" in [warning.code for warning in result.warnings]


def test_unlabelled_trees_lose_their_grades(train, tmp_path):
    teacher = train("sst/binary", "swem", out="teacher", data_dir=write(tmp_path))
    (tmp_path / "sst-trees" / "dev.txt").write_text("(4 good)")
    taught = {"method": "distill", "teacher": teacher, "options": {"distill": {"unlabelled": "sst/fine"}}}
    assert train("sst/binary", "tree-lstm", data_dir=tmp_path, **taught).n == 1


def test_the_treebanks_phrases_are_not_checked_and_its_test_rows_are_neither_learned_nor_hidden(
    train, tmp_path
):
    assert list(gluetune.check("sst/fine", data_dir=write(tmp_path)).splits) == [
        "train",
        "validation",
        "test",
    ]
    with pytest.raises(gluetune.UsageError, match="names the scored rows"):
        train("sst/fine", "swem", data_dir=tmp_path, train_split="test")
    with pytest.raises(gluetune.UsageError, match="cannot hide them"):
        board.create(tmp_path / "board", "sst/fine", data_dir=tmp_path)
