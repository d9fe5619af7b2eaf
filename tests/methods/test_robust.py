from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gluetune.methods.robust import SubRegWeighOptions, asa, subregweigh
from gluetune.methods.robust.perturbation import perturbed_scores
from gluetune.methods.robust.subwords import SubwordSampler
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()


def test_fp32_resolves_r3fs_noise_and_not_the_authors(tiny):
    def error(form):
        model, _ = build(tiny("bert"), TASK, "r3f", options={"r3f": {"form": form}})
        batch, gradients = batch_of(model, EXAMPLES), []
        noise = model.parts["r3f"].noise(model, model(batch))
        for dtype in (torch.float64, torch.float32):
            run = model.to(dtype)(batch)
            term = model.readout.answer.divergence(
                run.scores, perturbed_scores(noise.to(dtype), model, run)
            ).sum()
            each = torch.autograd.grad(term, list(model.trained().values()), materialize_grads=True)
            gradients.append(torch.cat([gradient.flatten().double() for gradient in each]))
        return (gradients[0] - gradients[1]).norm() / gradients[0].norm()

    assert error("scaled") < 1e-3 < error("code")


def test_asas_masks_are_binary_depend_on_the_input_and_leave_prediction_alone(tiny):
    model, _ = build(tiny("bert"), TASK, "asa")
    part, run = model.parts["asa"], model(batch_of(model, EXAMPLES[:1]))
    masked, other = (part.masked_pass(model, clean) for clean in (run, model(batch_of(model, EXAMPLES[3:4]))))
    masks = torch.stack(masked.notes[part])
    assert set(masks.unique().tolist()) == {0, 1}
    assert not torch.equal(masks, torch.stack(other.notes[part]))
    assert not torch.allclose(masked.scores, run.scores)
    assert torch.equal(scores_of(model, EXAMPLES), scores_of(build(tiny("bert"), TASK)[0], EXAMPLES))


def asa_gradients(folder, tau):
    model, _ = build(folder, TASK, "asa", options={"asa": {"tau": tau}})
    model.parts["asa"].term(model, model(batch_of(model, EXAMPLES))).sum().backward()
    return model.parts["asa"].adversaries[0].key.weight.grad, model.backbone.word_embeddings.weight.grad


def test_asas_adversary_gets_the_reversed_gradient_and_only_it_feels_tau(tiny, monkeypatch):
    (adversary, encoder), (freer, same) = (asa_gradients(tiny("bert"), tau) for tau in (0.5, 0))
    assert torch.equal(encoder, same) and not torch.allclose(adversary, freer)
    monkeypatch.setattr(asa, "reversed_gradient", lambda x: x)
    assert adversary.any() and torch.equal(adversary, -asa_gradients(tiny("bert"), 0.5)[0])


def test_subregweigh_weighs_by_agreement_down_to_a_third(tiny, monkeypatch):
    scout, recipe = build(tiny("bert"), TASK)
    agreeing = {row.id: count for row, count in zip(EXAMPLES, (10, 6, 1), strict=False)}

    def forward(batch):  # Barely sure when right and very sure when wrong, which must not matter.
        right = torch.arange(len(batch)) < agreeing[batch.examples[0].id]
        return SimpleNamespace(scores=torch.where(right[:, None], *torch.tensor([[0.1, 0], [0, 9]])))

    monkeypatch.setattr(scout, "forward", forward)
    runner = SimpleNamespace(
        recipe=recipe,
        targets=[],
        rows=EXAMPLES[:3],
        train=lambda _: [SimpleNamespace(path=SimpleNamespace(name=""))],
        load=lambda _: scout,
        remembered=lambda _title, _key, make: make(),
    )
    rows = subregweigh.weight_rows(SubRegWeighOptions(draws=50), runner)
    assert [row.note("weight") for row in rows] == pytest.approx([1, 0.6, 1 / 3])

    model, _ = build(tiny("bert"), TASK, "subregweigh")
    weighed, plain = (
        model.loss(batch_of(model, examples), dropout=None) for examples in (rows, EXAMPLES[:3])
    )
    torch.testing.assert_close(weighed / plain, torch.tensor([1, 0.6, 1 / 3]))


def test_the_kept_tokenisations_spell_the_text_and_differ(tiny):
    model, _ = build(tiny("bert"), TASK)
    tokenizer, row = (
        AutoTokenizer.from_pretrained(tiny("bert")),
        replace(EXAMPLES[0], fields={"text": "a lovely film"}),
    )
    tokenisations = subregweigh.choose_tokenisations(
        model, row, SubwordSampler(tokenizer, 0.1, 0), SubRegWeighOptions()
    )
    assert len(tokenisations) == 10 and len(set(tokenisations)) > 5
    assert {tokenizer.decode(ids) for (ids,) in tokenisations} == {"a lovely film"}


def test_word_pieces_pass_over_the_longest_match_at_the_rate():
    pieces = ["[UNK]", "play", "playing", "##ing", *"playing", *(f"##{letter}" for letter in "playing")]
    backend = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    sampler = SubwordSampler(PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]"), 0.3, 0)
    drawn = Counter(sampler.draw("playing ?", 1000, np.random.default_rng(0)))
    assert [ids for ids, _ in drawn.most_common(2)] == [(2, 0), (1, 3, 0)]
    assert drawn[2, 0] / 1000 == pytest.approx(0.7, abs=0.12)
