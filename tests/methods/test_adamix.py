import pytest
import torch
from torch.nn.functional import kl_div

from gluetune.core.seeds import derive
from gluetune.methods.peft.adapter import Bottleneck, adapt_sublayers
from gluetune.tasks.catalog import find
from gluetune.tasks.task import Example
from tests.support.parts import randomised
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
LONG = Example("long", {"text": "the film was " * 20}, "great")
NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"dropout_rate": 0.0},
}


@pytest.fixture
def mixed(tiny):
    def make(family="bert", task=TASK, **options):
        folder = tiny(family, **NO_DROPOUT[family])
        return randomised(build(folder, task, "adamix", options={"adamix": options})[0], "adamix")

    return make


def routes(model, seed, side="down"):
    """Per layer, the copies that one pass gives a gradient. The rows are unlike enough to be padded apart."""
    model.zero_grad()
    model(batch_of(model, [*EXAMPLES, LONG]), dropout=seed).scores.sum().backward()
    return tuple(
        tuple(at for at, copy in enumerate(getattr(adapter, side)) if copy.weight.grad is not None)
        for adapter in model.parts["adamix"].adapters.values()
    )


@pytest.mark.parametrize("family", NO_DROPOUT)
def test_a_pass_takes_one_copy_per_layer_and_layers_choose_apart(mixed, family):
    model = mixed(family, copies=2)
    taken = {routes(model, seed) for seed in range(16)}
    assert all(len(copies) == 1 for layers in taken for copies in layers)
    assert len({layers[:2] for layers in taken}) == 4


def test_an_unshared_up_projection_has_a_route_of_its_own(mixed):
    model = mixed(copies=2, share_up=False)
    assert len({(routes(model, seed)[0], routes(model, seed, "up")[0]) for seed in range(16)}) == 4


def test_it_predicts_as_one_adapter_of_averaged_weights(mixed, tiny):
    model = mixed()
    plain, _ = build(tiny("bert", **NO_DROPOUT["bert"]), TASK)
    branches = adapt_sublayers(plain, lambda width: Bottleneck(width, 48), ["ffn_out"])
    for name, branch in branches.items():
        adapter = model.parts["adamix"].adapters[name]
        branch.down.weight.data = sum(copy.weight for copy in adapter.down) / 4
        branch.down.bias.data = sum(copy.bias for copy in adapter.down) / 4
        branch.up = adapter.up[0]
        h = torch.randn(3, 32)
        mean_output = sum(branch.up(branch.activation(copy(h))) for copy in adapter.down) / 4
        assert not torch.allclose(branch(h), mean_output, atol=1e-2)
    assert scores_of(model, EXAMPLES).equal(scores_of(model, EXAMPLES))
    torch.testing.assert_close(scores_of(model, EXAMPLES), scores_of(plain, EXAMPLES))


@pytest.mark.parametrize("family", NO_DROPOUT)
def test_the_term_is_zero_for_one_copy_and_positive_for_two_routes(mixed, family):
    terms = {}
    for copies in (1, 4):
        model = mixed(family, copies=copies)
        terms[copies] = model.parts["adamix"].term(model, model(batch_of(model, EXAMPLES), dropout=0))
    assert terms[1].abs().max() < 1e-6 < terms[4].min()


@pytest.mark.parametrize("family", NO_DROPOUT)
def test_the_loss_is_one_task_loss_and_half_of_each_kl_with_its_target_held(mixed, family):
    model = mixed(family)
    batch, outputs = batch_of(model, EXAMPLES[-1:]), []
    with model.backbone.register_forward_hook(lambda *call: outputs.append(call[-1])):
        first, second = (model(batch, dropout=seed) for seed in (0, derive(0, "second route")))
    if family == "t5":  # Each token of the right answer, which is the second.
        right = [pick.row for pick in model.readout.encode(EXAMPLES[-1:])[0].picks if pick.answer == 1]
        p, q = (logits[right].log_softmax(-1) for logits in outputs)
    else:
        p, q = first.scores.log_softmax(-1), second.scores.log_softmax(-1)
    both = sum(
        kl_div(one, other.detach(), reduction="sum", log_target=True) for one, other in ((p, q), (q, p))
    )
    losses = model.loss(batch, dropout=0), model.readout.loss(first) + both / 2
    torch.testing.assert_close(*losses)
    trained = list(model.trained().values())
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, trained, materialize_grads=True) for loss in losses)
    )


def test_a_single_number_has_no_term(mixed):
    task = find("glue/stsb").task
    model = mixed(task=task)
    run = model(batch_of(model, [Example("0", dict.fromkeys(task.fields, "good"), 2.0)]), dropout=0)
    assert model.parts["adamix"].term(model, run) == 0
