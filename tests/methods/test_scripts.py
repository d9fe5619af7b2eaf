"""`tfidf`, `check` and the small models read every script, in either Unicode form."""

import json
from unicodedata import normalize
from zlib import crc32

import pytest

import gluetune
from gluetune.analysis.audit.classes import likely_typos
from gluetune.analysis.terms import term_ids
from gluetune.tasks.task import Example
from tests.exporting.support import assert_same, card_predict
from tests.support.tiny import build_small, separable

WORDS = {
    "hindi": ["हिन्दी", "किताब"],
    "tamil": ["தமிழ்", "கொடு"],
    "thai": ["สวัสดี", "ที่นี่"],
    "arabic": ["كَتَبَ", "مُدَرِّس"],
    "vietnamese": ["tiếng", "việt"],
    "korean": ["한국어", "좋다"],
    "chinese": ["很好看", "电影"],
}
#: Persian with a zero-width non-joiner, and Sinhala with a zero-width joiner.
JOINED = {"می\u200cخواهم": "میخواهم", "ශ්\u200dරී": "ශ්රී"}
#: Only a space after a vowel sign tells each adjective from its verb.
HINDI = [
    {"text": f"{day} {subject} {stem}{space}ली", "label": label}
    for day in ("आज", "कल", "अभी", "फिर")
    for subject in ("वह", "यह", "उसने कहा")
    for stem in ("खा", "पी")
    for space, label in (("", "adjective"), (" ", "verb"))
]
TEXTS = [" ".join(words) for words in WORDS.values()] + list(JOINED)
MIXED = [
    {"text": f"{text} {copy}", "label": f"class {at % 3}"} for at, text in enumerate(TEXTS) for copy in "ab"
]
DECOMPOSED = [normalize("NFD", text) for text in TEXTS]


def word_terms(*terms):
    return {2 * crc32(term.encode()) for term in terms}


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("script", WORDS)
def test_tfidf_counts_whole_words(script, form):
    text = " ".join(WORDS[script])
    found = {term for term in term_ids([normalize(form, text.upper())]) if term % 2 == 0}
    assert found == word_terms(*WORDS[script], text)


@pytest.mark.parametrize("word", JOINED)
def test_a_joiner_does_not_part_a_word(word):
    assert {term for term in term_ids([word]) if term % 2 == 0} == word_terms(JOINED[word])
    model, _ = build_small("swem", separable()[0], [Example("", {"text": word}, "great")])
    assert model.backbone.vectors.tokenizer.encode(word, add_special_tokens=False).tokens == [JOINED[word]]


def test_tfidf_tells_hindi_words_apart(train):
    assert train(HINDI, method="tfidf").score == 100


def test_a_small_model_keeps_marks_with_their_letters():
    rows = [Example("", {"text": "हिन्दी ที่นี่ 很好"}, "great")]
    tokenizer = build_small("swem", separable()[0], rows)[0].backbone.vectors.tokenizer
    tokens = tokenizer.encode(rows[0].fields["text"], add_special_tokens=False).tokens
    assert tokens == ["हिन्दी", "ที่", "นี่", "很", "好"]


def test_a_lexicon_finds_a_word_with_marks_beside_punctuation(tmp_path):
    (file := tmp_path / "scores.csv").write_text("word,score\nअच्छा,1.5\nbad,-1\n", "utf-8")
    task, examples = separable()
    for combining_marks, score in [(True, 1), (False, 0)]:
        options = {"file": str(file), "combining_marks": combining_marks}
        model, _ = build_small("swem", task, examples, "lexicon", lexicon=options)
        assert model.parts["lexicon"].pooled("बहुत अच्छा!")[0] == score


@pytest.mark.parametrize("model", ["tfidf", "random", "borrowed"])
def test_runs_and_exports_read_both_forms_alike(train, tiny, tmp_path, monkeypatch, model):
    vectors = {"source": tiny("roberta") if model == "borrowed" else "random"}
    training = (
        {"method": "tfidf"} if model == "tfidf" else {"family": "swem", "options": {"vectors": vectors}}
    )
    run = train(MIXED, validation=0, **training)
    expected = run.predict(TEXTS)
    assert run.predict(DECOMPOSED) == expected
    gluetune.export(run, format="onnx", out=tmp_path / "out", limit=2)
    assert_same(card_predict(tmp_path / "out", monkeypatch)(DECOMPOSED), expected)


def test_a_stored_tfidf_run_and_its_export_keep_their_tokenisation(train, tmp_path, monkeypatch):
    run = train(MIXED, method="tfidf", validation=0, options={"tfidf.combining_marks": False})
    expected = run.predict(TEXTS + DECOMPOSED)
    assert expected[: len(TEXTS)] != expected[len(TEXTS) :]
    record = json.loads((run.path / "run.json").read_text())
    del record["recipe"]["pieces"]["readout"]["tfidf"]["combining_marks"]
    (run.path / "run.json").write_text(json.dumps(record))
    assert gluetune.load(run.path).predict(TEXTS + DECOMPOSED) == expected
    gluetune.export(run.path, format="onnx", out=tmp_path / "out", limit=2)
    assert_same(card_predict(tmp_path / "out", monkeypatch)(TEXTS + DECOMPOSED), expected)


def test_check_sees_one_text_in_both_forms():
    rows = [{"text": normalize(form, "tiếng Việt 한국어"), "label": form} for form in ("NFC", "NFD")]
    audit = gluetune.check(rows)
    assert (audit.problems["duplicate"], audit.problems["conflict"]) == (1, 2)
    (summary,) = audit.splits.values()
    assert summary.characters.min == summary.characters.max


def test_check_finds_a_wrong_hindi_label_and_a_misspelt_one():
    audit = gluetune.check([HINDI[0] | {"label": "verb"}, *HINDI[1:]])
    assert [row["id"] for row in audit.rows] == ["0"]
    assert likely_typos({"शिकायत": 40, "शिकयत": 2}) == {"शिकयत": "शिकायत"}
