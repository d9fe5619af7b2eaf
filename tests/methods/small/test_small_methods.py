from dataclasses import replace

import pytest
import torch

import gluetune
from gluetune.core.forward import Clock
from gluetune.methods.small import lexicon, towe
from gluetune.tasks.task import Example
from tests.support import runs
from tests.support.parts import moved_by_a_step
from tests.support.tiny import SEPARABLE, SMALL, batch_of, build_small, scores_of, separable

TASK, EXAMPLES = separable()
TURNING = Example("but", {"text": "very bad, But lovely"}, "great")


def test_the_rule_moves_the_odds_by_the_last_clause_and_starts_with_no_weight():
    model, _ = build_small("cnn", TASK, [*EXAMPLES, TURNING], "logic-rules")
    batch = batch_of(model, [TURNING, EXAMPLES[0]])
    run = model(batch)
    teacher_scores, clause = (
        model.parts["logic-rules"].teacher_scores(model, run),
        replace(TURNING, fields={"text": "lovely"}),
    )
    moved = (teacher_scores - run.scores).diff().flatten()
    torch.testing.assert_close(
        moved, torch.tensor([6 * (2 * scores_of(model, [clause]).softmax(-1)[0, 1] - 1), 0])
    )
    plain = model.readout.loss(run)
    torch.testing.assert_close(model.loss(batch, dropout=None), plain)
    with model.at(Clock(15, 99, steps_per_epoch=10)):
        expected = 0.95**1.5 * plain + (1 - 0.95**1.5) * model.readout.answer.distance(
            run.scores, teacher_scores
        )
        torch.testing.assert_close(model.loss(batch, dropout=None), expected)


def test_stms_projected_table_stands_in_for_table_and_projection(train, teacher):
    run = train(family="cnn", method="stm", teacher=teacher(), options={"vectors": {"width": 64}})
    model = run._source.predictor(TASK).models[0].model
    before, vectors = scores_of(model, EXAMPLES), model.backbone.vectors
    vectors.fold()
    assert vectors.table.shape[1] == 50 and not vectors.projection
    torch.testing.assert_close(scores_of(model, EXAMPLES), before)


def test_towe_without_its_term_is_cbow_and_with_it_parts_the_classes():
    texts, labels = [[1, 5, 2], [2, 5, 1], [3, 5, 4], [4, 5, 3]] * 4, [0, 0, 1, 1] * 4
    classes = towe.salient_words(texts, labels, 7)
    assert classes.tolist() == [-1, 0, 0, 1, 1, -1, -1]

    def learned(weight, classes):
        part = build_small("swem", TASK, EXAMPLES, "towe", towe={"weight": weight})[0].parts["towe"]
        torch.manual_seed(0)
        return part.learn(texts, classes, torch.randn(7, 16))

    def separation(table):
        torch.manual_seed(0)
        return towe.class_separation(table, torch.arange(7), classes, 50)

    plain = learned(0, classes)
    assert torch.equal(plain, learned(0.1, torch.full([7], -1)))
    assert separation(learned(0.1, classes)) > separation(plain) + 50


def test_a_lexicon_answers_for_words_that_training_never_saw_and_stays_in_the_run(train, reviews, tmp_path):
    scores = {"good": 2, "fine": 2, "lovely": 2, "superb": 2, "Splendid": 3, "dire": -3}
    scores |= dict.fromkeys(("bad", "awful", "poor", "dull"), -2)
    (file := tmp_path / "words.csv").write_text(
        "word;score\n" + "".join(f"{k};{v},5\n" for k, v in scores.items())
    )
    run = train(family="swem", method="lexicon", options={"lexicon": {"file": str(file)}}, steps=40, lr=0.03)
    file.unlink()
    liked, disliked = gluetune.load(run.path).predict(["splendid", "DIRE"])
    assert liked.probabilities["great"] > disliked.probabilities["great"] + 0.05
    assert gluetune.train(reviews, init_from=run, steps=1, out=tmp_path / "again").method == "lexicon"


def test_vaders_own_scores_are_pooled_for_words_and_faces():
    pytest.importorskip("vaderSentiment")
    assert lexicon.word_scores(None)["good"] == pytest.approx(1.9 / 3.9)
    part = build_small("swem", TASK, EXAMPLES, "lexicon")[0].parts["lexicon"]
    good, bad, face = 1.9 / 3.9, -2.5 / 3.9, -1.9 / 3.9
    assert part.pooled("GOOD, the bad :(") == pytest.approx(
        [good, bad + face, good, bad, (good + bad + face) / 4]
    )


def test_a_lexicon_learns_under_the_margin_loss_too(tmp_path):
    (file := tmp_path / "words.csv").write_text("word,score\ngood,2\nbad,-2.5\n")
    model, recipe = build_small("capsule-b", TASK, EXAMPLES, "lexicon+max-norm", lexicon={"file": str(file)})
    moved = moved_by_a_step(model, recipe, EXAMPLES)
    assert "lexicon.layers.0.weight" in moved and "readout.layer.weight" not in moved


def test_a_lexicon_with_none_of_the_words_is_refused(train, tmp_path):
    (file := tmp_path / "words.csv").write_text("word,score\ngut,2\nschlecht,-2.5\n")
    with pytest.raises(gluetune.UsageError, match="scores none of the rows' words"):
        train(family="swem", method="lexicon", options={"lexicon": {"file": str(file)}})


@pytest.mark.parametrize(("method", "model"), [("towe", "swem"), ("logic-rules", "cnn")])
def test_a_method_brings_its_model(reviews, tmp_path, method, model):
    run = gluetune.train(
        reviews, method=method, options={"vectors.source": "random"}, steps=1, out=tmp_path / "run"
    )
    assert run.model == model


@pytest.mark.parametrize(
    "method", ["lora", "smart", "realformer", "dualcl", "heinsen-vectors", "subregweigh", "head"]
)
def test_a_method_that_needs_a_transformer_is_refused_by_name(train, method):
    with pytest.raises(gluetune.UsageError, match=rf"{method} (needs|and)|and {method} are"):
        train(family="cnn", method=method)


def test_a_model_is_no_method_but_is_listed(train):
    with pytest.raises(gluetune.UsageError, match="--model cnn"):
        train(method="cnn")
    assert {method["name"] for method in gluetune.list_methods()} >= SMALL.keys()
    assert "filters" in gluetune.list_methods("cnn")[0]["options"]


def test_a_warm_start_keeps_the_words_and_the_head(train, reviews, tmp_path):
    first = train(family="bilstm", out="first", lr=1e-2)
    second = gluetune.train(
        reviews, init_from=first, steps=1, lr=0, precision="fp32", out=tmp_path / "second"
    )
    torch.testing.assert_close(
        runs.probabilities(second.predict(["good", "dull"])),
        runs.probabilities(first.predict(["good", "dull"])),
    )


def test_a_tree_model_says_when_it_made_its_trees_up(train, tmp_path):
    run = train(family="tree-lstm")
    assert "balanced_trees" in [warning.code for warning in run.warnings]
    with pytest.raises(gluetune.UsageError, match="another graph for each text"):
        gluetune.export(run, format="onnx", out=tmp_path / "export")


_ALWAYS_EXPORTED = ("cnn-multichannel", "c-lstm")
_TRACEABLE = sorted(SMALL.keys() - {"tree-lstm", "mv-rnn", "mpad"})


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in _ALWAYS_EXPORTED else pytest.mark.grid) for name in _TRACEABLE],
)
@pytest.mark.slow
def test_the_onnx_export_gives_the_runs_probabilities_at_any_length(train, tmp_path, name):
    pytest.importorskip("onnxruntime")
    paired = name in ("cnn-multichannel", "lstm")
    rows = [row | ({"text_pair": "a " * at} if paired else {}) for at, row in enumerate(SEPARABLE * 2, 1)]
    run = train(rows, name, lr=1e-2, validation=0)
    gluetune.export(run, format="onnx", out=tmp_path / "export", limit=4)
    card = (tmp_path / "export" / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(card.replace("Path('.')", f"Path({str(tmp_path / 'export')!r})"), example := {"__name__": "example"})
    texts = ["?", "good", "very dull " * 40]
    for batch in (texts, texts[1:2]):
        given = [(text, "bad bad") for text in batch] if paired else batch
        found = torch.tensor([list(answer["probabilities"].values()) for answer in example["predict"](given)])
        torch.testing.assert_close(found, runs.probabilities(run.predict(given)), atol=1e-5, rtol=0)
