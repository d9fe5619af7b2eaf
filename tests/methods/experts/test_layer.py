"""The expert layer inside a model."""

import copy

import pytest
import torch
from torch.testing import assert_close

from gluetune.core.forward import Clock, Site
from gluetune.training.build import make_step
from gluetune.training.loop import fit
from tests.support.tiny import FAMILIES, WITHOUT_SITES, batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
ROUTERS = ["cosine-moe", "dynmoe", "star"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FFN = Site("ffn", 0)


def converted(folder, method, request=None, **options):
    """The model in float64, its recipe and its first layer of experts."""
    name = method.rpartition("+")[2]
    model, recipe = build(folder, TASK, method, options={name: options}, **request or {})
    return model.double(), recipe, next(iter(model.parts[name].layers.values()))


@torch.no_grad()
def make_distinct(layer):
    torch.manual_seed(0)
    for parameter in layer.experts.parameters():
        parameter += 0.1 * torch.randn_like(parameter)


def at_the_site(model, examples=EXAMPLES):
    """The layer's inputs and outputs in a packed pass, and where that was."""
    seen = []

    def watch(inner, x, where):
        seen.extend([x, inner(x), where])
        return seen[1]

    model(batch_of(model, examples), edits={FFN: watch})
    return seen


def stepper(model, recipe, micro_batch_size=None):
    step = make_step(model, recipe)
    return step, lambda clock: next(fit(model, lambda _: EXAMPLES, step, [clock], micro_batch_size))


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, ROUTERS[at % 3]) for at, family in enumerate(FAMILIES) if family not in WITHOUT_SITES),
        ("gpt2", "lora+star"),
        ("llama", "lora+dynmoe"),
    ],
)
def test_the_converted_model_starts_as_the_dense_one(tiny, family, method):
    both = {"decoder_layers": [1]} if family in ("t5", "bart") else {}
    model, _, _ = converted(tiny(family), method, layers=[0, 1], **both)
    assert_close(scores_of(model, EXAMPLES), scores_of(build(tiny(family), TASK)[0].double(), EXAMPLES))


@pytest.mark.parametrize("method", ["cosine-moe", "star"])
def test_a_lone_expert_is_scaled_by_its_probability(tiny, method):
    model, _, layer = converted(tiny("bert"), method, active=1)
    x, y, _ = at_the_site(model)
    logits = layer.router.logits(x, *layer.router.buffers())
    assert_close(y, logits.softmax(-1).amax(-1, keepdim=True) * model.backbone.sites("ffn")[FFN].module(x))


def test_the_authors_divided_bias_can_be_had(tiny):
    model, _, _ = converted(tiny("bert"), "lora+cosine-moe", divide_bias=True)
    dense = model.backbone.sites("ffn")[FFN].module
    bias = dense.layers["ffn_out"].bias.normal_()
    x, y, _ = at_the_site(model)
    assert_close(y, dense(x) - 0.75 * bias)


@pytest.mark.parametrize("method", [*ROUTERS, "lora+star"])
def test_each_expert_computes_its_own_tokens_and_no_others(tiny, method):
    model, _, layer = converted(tiny("bert"), method)
    make_distinct(layer)
    rows = []
    for expert in layer.experts:
        expert.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    x, y, where = at_the_site(model)
    weights = layer.router(x).weights
    assert sum(rows) == (weights.count_nonzero() if method == "dynmoe" else 4 * len(x)) < 8 * len(x)
    looped = [
        sum(
            weight * expert(token, where)
            for weight, expert in zip(token_weights, layer.experts, strict=True)
            if weight
        )
        for token, token_weights in zip(x, weights, strict=True)
    ]
    assert_close(y, torch.stack(looped))

    slot = next(slot for slot, column in enumerate(weights.T) if column.any() and not column.all())
    others = copy.deepcopy([expert.state_dict() for expert in layer.experts])
    for parameter in layer.experts[slot].parameters():
        parameter.detach().add_(0.1)
    assert torch.equal((at_the_site(model)[1] != y).any(-1), weights[:, slot] != 0)
    for other in set(range(len(others))) - {slot}:
        assert_close(layer.experts[other].state_dict(), others[other], atol=0, rtol=0)


@pytest.mark.parametrize("method", ROUTERS)
def test_padding_and_the_number_of_calls_change_nothing(tiny, method, monkeypatch):
    """One padded block of all the lines, against one block for each line."""
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    results = []
    for groups in (lambda lengths, *_: [lengths.argsort()], lambda lengths, *_: lengths.argsort()[:, None]):
        monkeypatch.setattr("gluetune.backbones.padded.similar_lengths", groups)
        model, _, layer = converted(tiny("mpnet", **NO_DROPOUT), method, dropout=0)
        part, batch = model.parts[method], batch_of(model, EXAMPLES)
        run = model(batch, dropout=0, commit=True)
        part.after(model, Clock(0, 1), lambda _: None)
        assert part.log_metrics()["experts"]["0"]["tokens"] == len(batch.source.ids)
        make_distinct(layer)
        scores = scores_of(model, EXAMPLES)
        results.append([scores, part.term(model, run), dict(layer.router.named_buffers())])
    assert_close(*results, atol=1e-9, rtol=0)


def test_the_last_block_routes_every_token_though_few_are_read(tiny):
    model, _, layer = converted(tiny("bert"), "star", layers=1)
    batch = batch_of(model, EXAMPLES)
    assert layer.totals([model(batch)])["tokens"] == len(batch.source.ids)


def test_the_auxiliary_loss_joins_the_task_loss_at_a_hundredth(tiny):
    model, _, _ = converted(tiny("bert"), "dynmoe", layers="0,1")
    batch = batch_of(model, EXAMPLES)
    assert_close(model.loss(batch, dropout=None), model.readout.loss(model(batch)) + 0.02, atol=1e-6, rtol=0)


def test_an_experts_dropout_comes_before_the_activation(tiny):
    _, _, layer = converted(tiny("bert"), "star", dropout=0.5)
    expert, seen = layer.experts[0].train(), []
    expert.network.activation.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    expert(torch.randn(100, 32, dtype=torch.float64), None)
    assert (seen[0] == 0).double().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("request_", "micro_batch_size"), [({}, 3), ({"recompute": True}, None)])
def test_the_basis_moves_once_a_step_however_the_step_is_computed(tiny, request_, micro_batch_size):
    routers = []
    for own_request, size in (({}, None), (request_, micro_batch_size)):
        model, recipe, layer = converted(tiny("bert", **NO_DROPOUT), "star", own_request, basis_rate=0.01)
        make_distinct(layer)
        before = copy.deepcopy(layer.router.state_dict())
        stepper(model, recipe, size)[1](Clock(0, 1))
        assert not any(torch.equal(value, before[name]) for name, value in layer.router.state_dict().items())
        assert "star.main_0.router.basis" in model.saved().keys() - model.trained().keys()
        routers.append(layer.router)
    assert_close(*(router.basis for router in routers))


def test_an_added_expert_starts_afresh_and_learns_while_the_others_keep_their_moments(tiny):
    model, recipe, layer = converted(tiny("bert"), "dynmoe", {"lr": 1e-3}, experts=2, pool=3)
    make_distinct(layer)
    step, advance = stepper(model, recipe)
    advance(Clock(0, 9, 4))
    layer.router.thresholds[0].detach().fill_(2)
    advance(Clock(2, 9, 4))
    weights, moments = copy.deepcopy(layer.experts[0].state_dict()), step.state().keys()
    advance(Clock(3, 9, 4))
    assert (
        model.parts["dynmoe"].log_metrics()["experts"]["0"].items() >= {"added": [0], "removed": [0]}.items()
    )
    assert_close(layer.experts[0].state_dict(), weights, atol=0, rtol=0)
    slot = ("experts.0.", "vectors.0/", "thresholds.0/")
    assert (
        moments - step.state().keys()
        == {name for name in moments if any(prefix in name for prefix in slot)}
        != set()
    )
    advance(Clock(4, 9, 4))
    assert not any(torch.equal(value, weights[name]) for name, value in layer.experts[0].state_dict().items())
    assert layer.router.thresholds[0] != 0


def test_under_lora_experts_are_low_rank_updates_in_place_of_the_blocks_own(tiny):
    options = {"lora": {"rank": 2, "sites": "query,ffn_in"}}
    model, _ = build(tiny("llama"), TASK, "cosine-moe+lora", options=options)
    (layer,) = model.parts["cosine-moe"].layers.values()
    assert sum(weight.numel() for weight in layer.experts.parameters()) == 8 * 3 * 2 * (32 + 64)
    assert list(model.parts["lora"].updates) == ["main_0_query", "main_1_query", "main_1_ffn_in"]
    assert not any(".mlp." in name for name in model.saved())


def test_a_schedule_of_loras_factors_reaches_the_experts(tiny):
    model, _ = build(tiny("bert"), TASK, "ffa-lora+cosine-moe")
    assert {name.rpartition(".")[2] for name in model.trained() if ".experts." in name} == {"b"}


def test_the_replaced_network_is_neither_trained_nor_saved(tiny):
    model, _ = build(tiny("bert"), TASK, "cosine-moe")
    assert {name.split(".")[3] for name in model.saved() if "intermediate" in name} == {"1"}
