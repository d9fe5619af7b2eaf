import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

import gluetune
from gluetune.core.forward import Clock
from gluetune.methods.few_shot.supcon import supcon_loss
from gluetune.tasks.catalog import find
from gluetune.tasks.task import Example
from gluetune.training.build import make_step
from gluetune.training.loop import fit
from tests.support import runs
from tests.support.tiny import SEPARABLE, batch_of, build, lesson_of, scores_of, separable

TASK, EXAMPLES = separable()
SST2, SENTENCE = find("sst2").task, Example("0", {"sentence": "a fine film"}, "positive")
NLI = ("contradiction", "neutral", "entailment")


@pytest.mark.parametrize("labels", [NLI, NLI[::-1], ("entailment", "not_entailment")])
@torch.no_grad()
def test_efl_starts_at_the_inference_models_chance_of_entailment(tiny, labels):
    folder = tiny("bert", labels=labels)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    pair = transformers.AutoTokenizer.from_pretrained(folder)(
        "a fine film", "It was great.", return_tensors="pt"
    )
    entailed = stock(**pair).logits.softmax(-1)[0, labels.index("entailment")]
    model, _ = build(folder, SST2, "efl")
    torch.testing.assert_close(scores_of(model, [SENTENCE]).softmax(-1)[0, 1], entailed)
    torch.testing.assert_close(model.loss(batch_of(model, [SENTENCE]), dropout=None)[0], -entailed.log())
    reworded, _ = build(folder, SST2, "efl", options={"efl": {"words": "bad,good"}})
    assert not torch.allclose(scores_of(reworded, [SENTENCE]), scores_of(model, [SENTENCE]))


def test_efl_describes_every_one_of_several_classes(tiny):
    task = replace(TASK, classes=(*TASK.classes, "fine"), prompts={})
    model, _ = build(tiny("bert", labels=NLI), task, "efl")
    assert len(model.readout.encode(EXAMPLES[:1])[0].source) == 3 == scores_of(model, EXAMPLES).shape[1]


def test_identical_features_cost_the_log_of_the_other_views():
    features, labels = torch.ones(8, 3), torch.tensor([0, 1] * 4)
    torch.testing.assert_close(supcon_loss(features, features, labels, 0.07), torch.full([8], math.log(7)))
    assert supcon_loss(features, features, torch.tensor([0] * 7 + [1]), 0.07)[-1] == 0


@pytest.fixture
def cppf(tiny):
    model, recipe = build(tiny("roberta"), TASK, "lm-cppf", options={"lm-cppf": {"draws": 1}}, lr=1e-3)
    rows = [row.noting(paraphrase={"text": f"a {row.fields['text']}"}) for row in EXAMPLES]
    model.readout.prepare(lesson_of(rows))
    return model, recipe, rows


@torch.no_grad()
def test_lm_cppf_reads_the_masked_models_logits_after_one_demonstration_per_class(cppf, tiny):
    model, _, rows = cppf
    tokenizer, stock = (
        model.backbone.tokenizer,
        transformers.AutoModelForMaskedLM.from_pretrained(tiny("roberta")),
    )
    (line,) = model.readout.encode(rows[:1])[0].source
    prompt, first, second, _ = tokenizer.decode(line.ids).split("</s>")
    assert (prompt, first[-13:], second[-16:]) == (
        "<s>good good It was<mask>.",
        "It was great.",
        "It was terrible.",
    )
    words = [tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" great", " terrible")]
    expected = stock.eval()(torch.tensor([line.ids])).logits[0, line.read[0], words]
    torch.testing.assert_close(scores_of(model, rows[:1])[0].log_softmax(0), expected.log_softmax(0))


def test_no_view_is_shown_its_own_answer_and_the_draws_vary(cppf):
    model, _, rows = cppf
    seen = {
        model.backbone.tokenizer.decode(view.source[0].ids).split("</s>")[1]
        for draw in range(20)
        for view in model.readout.views(rows[:1], draw)
    }
    assert len(seen) == 3 and not any(text.startswith("good good") for text in seen)


def test_each_batch_advances_both_optimisers_once(cppf):
    model, recipe, rows = cppf
    step = make_step(model, recipe)
    list(fit(model, lambda _: rows, step, [Clock(0, 2), Clock(1, 2)]))
    counts = {key: value.item() for key, value in step.state().items() if key.endswith("/step")}
    table = "backbone.embeddings.word_embeddings.weight/step"
    assert counts[table] == counts[f"first:{table}"] == counts["first:readout.projection.weight/step"] == 2
    assert "readout.projection.weight/step" not in counts


def test_paraphrases_come_from_a_column_with_no_model(tiny, tmp_path):
    rows = [row | {"again": f"a {row['text']}"} for row in SEPARABLE]
    options = {"lm-cppf.column": "again", "lm-cppf.paraphraser": str(tmp_path / "absent")}
    run = gluetune.train(
        rows, model=tiny("bert"), method="lm-cppf", steps=1, options=options, out=tmp_path / "run"
    )
    assert run.protocol.trained_rows == 6
    assert "again" not in (run.path / "predictions" / "validation.jsonl").read_text()
    with pytest.raises(gluetune.UsageError, match=r"lm-cppf\.column=again\. Set it again"):
        gluetune.train(rows, init_from=run, text="text", steps=1, out=tmp_path / "next")


def test_dualcl_swaps_its_logits_with_its_label_tokens(tiny):
    straight, swapped = (
        scores_of(build(tiny("roberta"), TASK, "dualcl", options={"dualcl": {"words": words}})[0], EXAMPLES)
        for words in ("good,bad", "bad,good")
    )
    torch.testing.assert_close(straight, swapped.flip(1), atol=1e-4, rtol=1e-5)
    assert not torch.allclose(straight, swapped, atol=1e-2)


def test_dualcls_labels_share_a_position_that_no_other_token_has(tiny):
    model, _ = build(tiny("bert"), TASK, "dualcl")
    positions = batch_of(model, EXAMPLES[:1]).source.position_ids.tolist()
    assert positions == [0, 1, 1, *range(2, len(positions) - 1)]


def test_a_dualcl_run_from_before_label_position_keeps_its_labels_at_zero(train):
    run = train(method="dualcl", options={"dualcl.label_position": 0})
    record = runs.record(run)
    del record["recipe"]["pieces"]["readout"]["dualcl"]["label_position"]
    (run.path / "run.json").write_text(json.dumps(record))
    rows = gluetune.predict(run.path, [row["text"] for row in SEPARABLE]).rows
    answers = torch.tensor([list(row["probabilities"].values()) for row in rows])
    torch.testing.assert_close(answers, runs.saved_probabilities(run), atol=1e-5, rtol=0)
    continued = train(method=None, init_from=run.path, out="continued", steps=1)
    assert runs.record(continued)["recipe"]["pieces"]["readout"]["dualcl"]["label_position"] == 0


@pytest.mark.parametrize("options", [{}, {"dropout": True}])
def test_dualcl_has_dropout_only_if_asked(tiny, options):
    model, _ = build(tiny("bert"), TASK, "dualcl", options={"dualcl": options})
    first, second = (model(batch_of(model, EXAMPLES), dropout=seed).scores for seed in (1, 2))
    assert torch.equal(first, second) == (not options)


def test_dualcls_contrast_alone_reaches_the_text_and_the_true_label(tiny):
    model, _ = build(tiny("bert"), TASK, "dualcl", options={"dualcl": {"alpha": 1}})
    run = model(batch_of(model, EXAMPLES))
    (gradient,) = torch.autograd.grad(model.readout.loss(run).sum(), run.outputs)
    reached = gradient.view(8, 3, -1).any(-1).tolist()
    assert reached == [[True, True, False]] * 4 + [[True, False, True]] * 4


@pytest.mark.parametrize("method", ["dualcl", "lm-cppf"])
def test_a_label_word_of_several_tokens_is_refused(tiny, method):
    with pytest.raises(gluetune.UsageError, match="'magnificent' is"):
        build(tiny("bert"), TASK, method, options={method: {"words": "magnificent,bad"}})


@pytest.mark.parametrize("method", ["dualcl", "lm-cppf", "efl", "subregweigh", "logic-rules"])
def test_numbers_are_refused_by_name(tiny, method):
    with pytest.raises(gluetune.UsageError, match=f"{method} needs a task with"):
        build(tiny("bert", labels=NLI), find("stsb").task, method)
