from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.forward import Clock, Site
from gluetune.readouts.language_model import language_model
from gluetune.tasks.task import Example, Task
from gluetune.training.build import make_sampler
from tests.support import runs
from tests.support.parts import moved_by_a_step
from tests.support.staged import EXAMPLES, TASK, fill_at_random, seen_at, with_part
from tests.support.tiny import AUTO_CLASSES, batch_of, build, scores_of

CORPUS = Task("corpus", "number", ("text", "general"), (), ("{text}",))
TEXTS = [
    Example(
        str(number), {"text": "the film was very good " * number, "general": "a dull trip " * number}, 0.0
    )
    for number in (1, 2, 8)
]
SITE = Site("ffn_out", 0)


def first_stage(folder, **options):
    model, recipe = build(folder, CORPUS, "mixda-domain", options={"mixda-domain": options})
    return model, model.parts["mixda-domain"], recipe


def general_text(model):
    return model.batch(
        model.readout.encode([replace(row, fields={"text": row.fields["general"]}) for row in TEXTS])
    )


def test_the_sampling_loss_starts_at_the_mean_square_of_the_layer_on_general_text(tiny):
    model, part, _ = first_stage(tiny("bert"))
    ((a, output, where),), _ = seen_at(model, SITE, general_text(model))
    stock = model.backbone.sites("ffn_out")[SITE].module(a)
    run = model(batch_of(model, TEXTS))
    loss = part.sampling_loss(model, run)
    assert not output.any() and loss.min() > 0
    assert_close(loss, torch.stack([stock[where.example == row].square().mean() for row in range(3)]))
    assert_close(model.loss(run.batch, dropout=None), 0.5 * model.readout.loss(run) + loss)
    loss.sum().backward()
    assert part.adapters["main_0_ffn_out"].up.weight.grad.any()


@torch.no_grad()
def test_the_sampling_loss_vanishes_where_the_adapter_equals_the_layer(tiny):
    model, part, _ = first_stage(tiny("bert"))
    layer, adapter = model.backbone.sites("ffn_out")[SITE].module, part.adapters["main_0_ffn_out"]
    adapter.down, adapter.activation = torch.nn.Identity(), torch.nn.Identity()
    adapter.up = torch.nn.Linear(64, 32)
    adapter.up.load_state_dict(layer.state_dict())
    assert part.sampling_loss(model, model(batch_of(model, TEXTS))).max() < 1e-10


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_the_first_stage_moves_only_domain_adapters(tiny, family):
    model, _, recipe = first_stage(tiny(family))
    moved = moved_by_a_step(model, recipe, TEXTS)
    assert moved and all(name.startswith("mixda-domain.adapters.") for name in moved)


def test_a_missing_language_model_head_is_learned_and_left_behind(train, tiny):
    folder = tiny("bert", labels=("a", "b"))
    model, _, _ = first_stage(folder)
    assert {name.split(".")[1] for name in model.trained()} == {"cls", "adapters"}
    assert not any(".cls." in name for name in runs.weights(train(method="mixda", model=folder)))


def test_the_second_stage_leaves_the_domain_adapters_as_they_were(train):
    final = runs.weights(train(method="mixda", lr=1e-2))
    (stage,) = gluetune.cache().stages
    learned = runs.weights(gluetune.load(stage.run))
    for name in ("down.weight", "up.weight", "up.bias"):
        kept = final[f"mixda.mixtures.main_0_ffn_out.domains.0.{name}"]
        assert kept.any() and kept.equal(learned[f"mixda-domain.adapters.main_0_ffn_out.{name}"])


@torch.no_grad()
def gated(tiny, *biases):
    model, part, _ = with_part(tiny("bert"), "mixda")
    mixture = part.mixtures["main_0_ffn_out"]
    fill_at_random(*mixture.domains.parameters(), spread=0.3)
    mixture.gate[2].weight.zero_()
    mixture.gate[2].bias.copy_(torch.tensor(biases))
    for adapter in part.adapters.values():
        adapter.up.weight.zero_()
    return model


def test_a_gate_that_takes_only_the_layer_gives_the_backbone(tiny):
    backbone, _ = build(tiny("bert"), TASK)
    assert_close(scores_of(gated(tiny, -99, -99, 99), EXAMPLES), scores_of(backbone, EXAMPLES))


def test_a_gate_that_takes_only_a_domain_shuts_the_layer_out(tiny):
    model = gated(tiny, 99, -99, -99)
    scores = scores_of(model, EXAMPLES)
    assert not torch.allclose(scores, scores_of(gated(tiny, -99, -99, 99), EXAMPLES))
    fill_at_random(model.backbone.sites("ffn_out")[SITE].weight)
    assert_close(scores_of(model, EXAMPLES), scores)


@torch.no_grad()
@pytest.mark.parametrize("gate", ["paper", "code"])
def test_each_token_has_its_own_weights_and_then_the_task_adapter(tiny, gate):
    model, part, _ = with_part(tiny("llama"), "mixda", gate=gate)
    fill_at_random(*part.parameters(), spread=0.1)
    mixture, batch = part.mixtures["main_0_ffn_out"], batch_of(model, EXAMPLES)
    ((attended, _, _),), _ = seen_at(model, SITE._replace(kind="ffn_in"), batch)
    ((a, output, _),), _ = seen_at(model, SITE, batch)
    weights = mixture.gate(attended if gate == "paper" else a)
    assert torch.allclose(weights.sum(-1), torch.ones(())) == (gate == "code")
    choices = [*(domain(a) for domain in mixture.domains), model.backbone.sites("ffn_out")[SITE].module(a)]
    mixed = sum(weight[:, None] * choice for weight, choice in zip(weights.T, choices, strict=True))
    assert_close(output, mixed + part.adapters["main_0_ffn_out"](mixed))


@torch.no_grad()
@pytest.mark.parametrize(("family", "kind"), [("bert", "masked"), ("gpt2", "causal"), ("t5", "seq2seq")])
def test_the_loss_on_text_is_the_stock_models_own(tiny, family, kind):
    model, _ = build(tiny(family), CORPUS, "lora+language-model")
    stock = AUTO_CLASSES[kind].from_pretrained(tiny(family)).eval()
    losses = model.loss(batch_of(model, TEXTS), dropout=None)
    for row, loss in zip(model.readout.encode(TEXTS), losses, strict=True):
        ids, (line,) = model.backbone.tokenizer(row.example.fields["text"].strip())["input_ids"], row.source
        inputs, labels = (ids, ids) if kind == "causal" else (line.ids, [pick.column for pick in row.picks])
        if kind == "masked":
            labels = [token if at in line.read else -100 for at, token in enumerate(ids)]
            assert len(line.read) == round(0.15 * (len(ids) - 2))
        assert_close(loss, stock(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss)


def test_hidden_spans_and_their_answer_make_up_the_text(tiny):
    readout = language_model(None, CORPUS, Pretrained.find(tiny("t5")), 512)
    readout._sentinels = range(1000, 1100)
    ids = readout._builder.tokenizer(TEXTS[2].fields["text"].strip())["input_ids"]
    for row in readout.encode([replace(TEXTS[2], id=str(number)) for number in range(20)]):
        spans = {}
        for token in [pick.column for pick in row.picks][:-1]:
            if token >= 1000:
                span = spans[token] = []
            else:
                span.append(token)
        assert list(spans) == [1000, 1001] and sum(map(len, spans.values())) == 6
        assert [filled for token in row.source[0].ids for filled in spans.get(token, [token])] == ids


def test_other_tokens_are_hidden_each_time_that_a_text_comes_up(tiny):
    model, _, recipe = first_stage(tiny("bert"))
    sampler = make_sampler(recipe, TEXTS[2:])
    hidden = [model.readout.encode(sampler(Clock(step, 2)))[0].source[0].read for step in (0, 1, 0)]
    assert hidden[0] == hidden[2] != hidden[1]
