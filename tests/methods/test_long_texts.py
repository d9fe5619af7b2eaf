"""A huge text costs `tfidf` and the small models little memory, and gets the answer that it should."""

import random
import tracemalloc

import pytest

import gluetune
from gluetune.analysis.terms import term_ids
from gluetune.tasks.task import Example
from tests.exporting.support import assert_same, card_predict
from tests.support.tiny import build_small, separable

TASK, EXAMPLES = separable()


def traced_peak(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_tfidf_keeps_only_the_known_terms_of_a_huge_text(train, tmp_path, monkeypatch):
    run, draws = train(method="tfidf"), random.Random(0)
    text = " ".join(f"{draws.getrandbits(40):x} {draws.choice(['good', 'very dull'])}" for _ in range(6000))
    run.predict(["good"])
    assert traced_peak(run.predict, [text]) < 12 * len(text)
    gluetune.export(run, format="onnx", out=tmp_path / "out", limit=2)
    assert_same(card_predict(tmp_path / "out", monkeypatch)([text]), run.predict([text]))


def test_words_and_pairs_are_whole_where_a_text_is_read_in_blocks():
    assert set(term_ids(["good" + " " * 60_000 + "film"])) == set(term_ids(["good film"]))
    assert set(term_ids(["lovely " * 8000])) == set(term_ids(["lovely lovely"]))


@pytest.mark.parametrize("name", ["cnn", "tree-lstm"])
def test_a_small_model_tokenises_only_the_start_of_a_huge_text(name):
    readout = build_small(name, TASK, EXAMPLES)[0].readout
    long, huge = ([Example("", {"text": "very " + "good film " * count + "."})] for count in (1000, 600_000))
    assert traced_peak(readout.encode, huge) < len(huge[0].fields["text"])
    assert readout.encode(huge)[0][1:] == readout.encode(long)[0][1:]


def test_a_text_that_is_cut_by_characters_counts_as_cut():
    readout = build_small("cnn", TASK, EXAMPLES)[0].readout
    (row,) = readout.encode([Example("", {"text": "good" + " " * 60_000 + "bad"})])
    assert row.cut and row.tokens == 2


def test_a_lexicon_reads_a_huge_text_in_blocks(tmp_path):
    (file := tmp_path / "scores.csv").write_text("word,score\ngood,1.5\nbad,-0.75\n")
    part = build_small("swem", TASK, EXAMPLES, "lexicon", lexicon={"file": str(file)})[0].parts["lexicon"]
    text = "good bad " * 50_000
    assert traced_peak(part.pooled, text) < 4 * len(text)
    assert part.pooled(text) == [50_000, -25_000, 1, -0.5, 0.25]
