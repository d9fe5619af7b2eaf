import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sklearn.feature_extraction.text import TfidfVectorizer

import gluetune
from gluetune.analysis.terms import term_ids
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Part
from gluetune.data.tables.declaration import declare
from gluetune.methods import registry
from gluetune.methods.baselines import TfidfOptions
from gluetune.methods.baselines.setfit import pairs
from gluetune.methods.baselines.tfidf import Tfidf
from gluetune.recipes.spec import Options, Spec
from gluetune.tasks.task import Example
from tests.support import runs
from tests.support.tiny import BAD, GOOD, SEPARABLE, batch_of, build, separable

NOUNS = ("film", "meal", "trip", "book")


def rows_of(label, count=80):
    draw = random.Random(0)
    words = [(draw.choice(GOOD + BAD), draw.choice(NOUNS)) for _ in range(count)]
    return [
        {"text": f"{word} {noun} {row}", "label": label(word, noun)} for row, (word, noun) in enumerate(words)
    ]


@pytest.mark.parametrize("paired", [False, True])
def test_each_half_of_tfidf_equals_scikit_learns(monkeypatch, paired):
    monkeypatch.setattr("gluetune.methods.baselines.term_counts._HUGE_ROW", 30)
    monkeypatch.setattr("gluetune.data.windows._MOST_ROWS", 4)
    texts = ["A good, good film", "dull film", "", "a film so long that it counts as huge", "a lovely trip!"]
    fields = ["text", "text_pair"][: 1 + paired]
    rows = [(text, texts[row % 5 - 1])[: 1 + paired] for row, text in enumerate(texts * 2)]
    model = Tfidf(TfidfOptions(), declare("made-up", "class", ("a", "b"), dict.fromkeys(fields, ())))
    ours = model.fit_features([Example("", dict(zip(fields, row, strict=True))) for row in rows]).toarray()
    for half in (0, 1):
        terms = [[term for term in term_ids(row) if term % 2 == half] for row in rows]
        theirs = TfidfVectorizer(analyzer=list, sublinear_tf=True).fit_transform(terms).toarray()
        np.testing.assert_allclose(ours[:, model.terms % 2 == half], theirs, atol=1e-6)


def test_tfidf_trains_predicts_and_is_evaluated_without_torch(reviews, tmp_path):
    script = (
        "import sys; from gluetune.cli import run; table, out = sys.argv[1:]\n"
        "assert not run(['train', table, '--method', 'tfidf', '--out', out, '--validation', '0'])\n"
        "assert not run(['predict', out, table])\n"
        "import gluetune; gluetune.evaluate(out, [{'text': 'never seen', 'label': 'great'}])\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, reviews, tmp_path / "run"], check=True)


def test_tfidf_answers_rows_that_have_no_known_term(train):
    run = train(method="tfidf")
    alone, among_others = run.predict(["猫"])[0], run.predict(["good film", "猫", "犬"])[1:]
    assert [alone.probabilities] * 2 == [each.probabilities for each in among_others]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop("backbone.idf"), "lacks backbone.idf"),
        (lambda weights: weights.update({"backbone.idf": torch.ones(3)}), "does not fit"),
        (lambda weights: weights.update({"stray": torch.ones(3)}), "does not fit"),
        (lambda weights: weights["readout.layer.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_damaged_tfidf_weights_are_refused(train, change, cause):
    run = train(method="tfidf")
    change(weights := {name: tensor.clone() for name, tensor in runs.weights(run).items()})
    save_file(weights, run.path / "weights.safetensors")
    with pytest.raises(gluetune.UsageError, match=cause):
        run.predict(["good"])


def test_a_tfidf_run_that_was_stopped_is_resumed(train, monkeypatch):
    whole = train(method="tfidf", out="whole")
    with monkeypatch.context() as patch, pytest.raises(runs.Crash):
        patch.setattr(Tfidf, "save", lambda *_: runs.crash(None))
        train(method="tfidf")
    runs.assert_same_weights(train(method="tfidf", resume=True), whole)


def test_tfidf_refuses_a_plug_ins_part(train, monkeypatch):
    monkeypatch.setitem(registry._added, "nudge", Spec(name="nudge", slot="part", build=Part))
    with pytest.raises(gluetune.UsageError, match="cannot be combined with the plug-in nudge"):
        train(method="tfidf+nudge", model=None, steps=None)


@pytest.mark.parametrize(
    ("label", "options", "least"),
    [
        (lambda word, noun: noun, {}, 100),
        (lambda word, noun: [noun, *["liked"] * (word in GOOD)], {}, 90),
        (lambda word, noun: 1e6 + 1e4 * NOUNS.index(noun) + 0.5, {"kind": "number"}, 90),
    ],
    ids=["class", "multilabel", "number"],
)
def test_tfidf_learns_every_kind_of_answer_and_reloads(train, label, options, least):
    rows = rows_of(label)
    run = train(rows, method="tfidf", **options)
    assert run.score >= least and run.model is None
    assert gluetune.evaluate(run, rows).score >= least


@pytest.mark.parametrize("method", ["tfidf", "probe"])
def test_a_class_of_one_row_or_of_none_does_no_harm(train, method):
    rows = [*rows_of(lambda word, noun: noun, 40), {"text": "one of a kind", "label": "rare"}]
    run = train(rows, method=method, classes=[*NOUNS, "rare", "unseen"])
    (answer,) = run.predict(["good film"])
    assert answer.probabilities["unseen"] < 0.01 and sum(answer.probabilities.values()) == pytest.approx(1)


def test_a_probe_saves_only_its_head(train):
    assert all(
        name.startswith("readout.")
        for name in runs.weights(train(method="probe", family="mpnet"))
        if "pooler" not in name
    )


@pytest.mark.parametrize("method", ["tfidf", "probe", "setfit"])
def test_baselines_refuse_choices_by_name(train, made_up_data, method):
    with pytest.raises(gluetune.UsageError, match=f"{method} needs a task"):
        train("copa", method=method, data_dir=made_up_data)


def test_half_of_setfits_pairs_share_a_class_however_many_classes_there_are():
    examples = [Example(str(row), {"text": ""}, f"class {row % 100}") for row in range(40_000)]
    drawn = pairs(Options(), examples, 16, seed=0)(Clock(3, 10))
    assert Counter(pair.label == pair.partner.label for pair in drawn) == {True: 8, False: 8}


def test_setfits_loss_is_the_squared_error_of_the_cosine(tiny):
    task, examples = separable()
    model, _ = build(tiny("bert"), task, "setfit")
    drawn = pairs(Options(), examples, 4, seed=0)(Clock(0, 1))
    first, second = (
        torch.from_numpy(model.readout.features(model, side))
        for side in ([Example("", pair.fields) for pair in drawn], [pair.partner for pair in drawn])
    )
    expected = (torch.cosine_similarity(first, second) - torch.tensor([0.0, 1, 0, 1])) ** 2
    torch.testing.assert_close(model.loss(batch_of(model, drawn), dropout=None), expected)


@pytest.mark.parametrize(("kind", "method"), [("class", "zero-shot"), ("multilabel", "zero-shot+entailment")])
def test_zero_shot_from_class_names_equals_the_hf_pipeline(train, tiny, kind, method):
    folder = tiny("bart", labels=("contradiction", "neutral", "entailment"))
    texts = [row["text"] for row in SEPARABLE]
    run = train(
        [{"text": text} for text in texts],
        model=folder,
        method=method,
        steps=None,
        classes="good_film,meal",
        kind=kind,
    )
    classify = transformers.pipeline("zero-shot-classification", folder, device="cpu")
    for text, answer in zip(texts, run.predict(texts), strict=True):
        theirs = classify(
            text,
            ["good film", "meal"],
            hypothesis_template="This text is about {}.",
            multi_label=kind == "multilabel",
        )
        expected = theirs["scores"][theirs["labels"].index("meal")]
        assert answer.probabilities["meal"] == pytest.approx(expected, abs=1e-5)
    assert run.score is None
