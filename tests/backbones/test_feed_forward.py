"""The `ffn` site: a whole feed-forward network that an edit can wrap or replace."""

import pytest
import torch

from gluetune.core.forward import Site
from tests.support.tiny import FAMILIES, WITHOUT_SITES, batch_of, build, separable

TASK, EXAMPLES = separable()
LISTED = [(family, {}) for family in FAMILIES if family not in WITHOUT_SITES]
GATED_T5 = ("t5", {"feed_forward_proj": "gated-gelu"})


def scores_and_gradients(model, **options):
    model.zero_grad()
    scores = model(batch_of(model, EXAMPLES), **options).scores
    scores.square().sum().backward()
    return scores, {name: weight.grad for name, weight in model.trained().items() if weight.grad is not None}


@pytest.mark.parametrize(("family", "settings"), [*LISTED, GATED_T5, ("gemma2", {}), ("phi3", {})])
def test_the_site_and_its_copy_compute_what_the_hf_block_does(tiny, family, settings):
    model, _ = build(tiny(family, **settings), TASK)
    sites = model.backbone.sites("ffn")
    assert {site[1:] for site in sites} == {site[1:] for site in model.backbone.sites("ffn_out")}
    scores, gradients = scores_and_gradients(model)
    wrapped = scores_and_gradients(model, edits=dict.fromkeys(sites, lambda inner, x, where: inner(x)))
    torch.testing.assert_close(wrapped, (scores, gradients), atol=1e-4, rtol=1e-4)

    copies = {site: network.module.copied() for site, network in sites.items()}
    for network in sites.values():
        for weight in network.module.parameters():
            weight.detach().zero_()
    batch = batch_of(model, EXAMPLES)
    replaced = model(batch, edits=dict.fromkeys(sites, lambda inner, x, where: copies[where.site](x)))
    torch.testing.assert_close(replaced.scores, scores, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(model(batch).scores, scores, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "llama", "t5"])
def test_edits_of_its_layers_run_inside_it_and_it_sees_each_real_token_once(tiny, family):
    model, _ = build(tiny(family), TASK)
    batch, seen = batch_of(model, EXAMPLES), []

    def watch(inner, x, where):
        seen.extend(where.tokens.tolist())
        return inner(x)

    doubled = {Site(kind, 0): lambda inner, x, where: 2 * inner(x) for kind in ("ffn_in", "ffn_out")}
    expected = model(batch, edits=doubled).scores
    torch.testing.assert_close(model(batch, edits=doubled | {Site("ffn", 0): watch}).scores, expected)
    assert not torch.allclose(model(batch).scores, expected)
    assert sorted(seen) == list(range(len(batch.source.ids)))


@pytest.mark.parametrize(
    ("family", "setting"),
    [("t5", "dropout_rate"), ("bart", "activation_dropout"), ("modernbert", "mlp_dropout")],
)
def test_the_dropout_between_its_layers_follows_the_models_mode(tiny, family, setting):
    model, _ = build(tiny(family, **{setting: 0.5}), TASK)
    network, x = model.backbone.sites("ffn")[Site("ffn", 0)].module, torch.ones(2, 32)
    assert torch.equal(network(x), network(x))
    model.train()
    assert not torch.equal(network(x), network(x))
