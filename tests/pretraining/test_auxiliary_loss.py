"""The language-model loss in fine-tuning."""

import pytest
import torch
import transformers

import gluetune
from tests.support.tiny import batch_of, build, separable

TASK, ROWS = separable()


def model_with(folder, method="full", **options):
    return build(folder, TASK, f"{method}+aux-lm", options={"aux-lm": options})[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
@torch.no_grad()
def test_the_term_is_the_checkpoints_own_loss_on_each_row(tiny, family, settings):
    model = model_with(tiny(family, **settings))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny(family, **settings)).eval()
    batch = batch_of(model, ROWS[:3])
    sequences = [torch.tensor([row.source[0].ids]) for row in model.readout.encode(ROWS[:3])]
    expected = torch.stack([theirs(ids, labels=ids).loss for ids in sequences])
    torch.testing.assert_close(
        model.loss(batch, dropout=None), model.readout.loss(model(batch)) + 0.02 * expected
    )


def test_a_weight_of_zero_is_plain_fine_tuning(tiny):
    models = [model_with(tiny("gpt2"), weight=0), build(tiny("gpt2"), TASK, "full")[0]]
    for model in models:
        model.loss(batch_of(model, ROWS), dropout=None).sum().backward()
    torch.testing.assert_close(
        *({name: each.grad for name, each in model.trained().items()} for model in models)
    )


def test_without_the_labels_the_blocks_still_get_a_gradient(tiny):
    model = model_with(tiny("llama"), labels=0)
    model.loss(batch_of(model, ROWS), dropout=None).sum().backward()
    assert {name for name, each in model.trained().items() if each.grad is None or not each.grad.any()} == {
        "readout.layer.weight"
    }


def test_under_lora_the_language_model_head_stays_frozen(tiny):
    assert not [name for name in model_with(tiny("llama"), "lora").trained() if name.startswith("aux-lm")]


@torch.no_grad()
def test_the_head_reads_the_last_real_token(tiny):
    model = model_with(tiny("gpt2"))
    base = transformers.AutoModel.from_pretrained(tiny("gpt2")).eval()
    last = [
        base(torch.tensor([row.source[0].ids])).last_hidden_state[0, -1] for row in model.readout.encode(ROWS)
    ]
    torch.testing.assert_close(model(batch_of(model, ROWS)).outputs, torch.stack(last), atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_two_dropouts_are_set_apart_and_only_for_training(tiny):
    def differs(**options):
        model = model_with(tiny("gpt2"), **options)
        trained, plain = (model(batch_of(model, ROWS), dropout=seed) for seed in (1, None))
        torch.testing.assert_close(plain.scores, model.readout.layer(plain.outputs))
        return [
            not torch.allclose(getattr(trained, name), getattr(plain, name), atol=1e-5)
            for name in ("outputs", "scores")
        ]

    assert differs(dropout=0) == [False, False]
    assert differs(dropout=0, head_dropout=0.3) == [False, True]
    with pytest.raises(gluetune.UsageError, match="no dropout layers"):
        model_with(tiny("llama"), dropout=0.2)


def test_a_model_that_sees_the_next_token_is_refused(tiny):
    with pytest.raises(gluetune.UsageError, match="needs a decoder"):
        model_with(tiny("xlnet"))
