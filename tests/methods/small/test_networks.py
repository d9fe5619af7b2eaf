"""Tests of what sets each small network apart, which a similar but wrong network would fail."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from gluetune.methods.small.backbone import Text, truncated_lengths
from gluetune.methods.small.networks import layers, memory
from gluetune.methods.small.networks.capsules import capsule_length, route
from gluetune.methods.small.networks.layers import reverse_tokens
from gluetune.tasks.catalog import find
from gluetune.tasks.task import Example
from tests.support.parts import moved_by_a_step
from tests.support.tiny import SMALL, batch_of, build_small, scores_of, separable

TASK, EXAMPLES = separable()
ROWS = [*EXAMPLES, Example("abc", {"text": "a b c"}, "great")]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network(name, **options):
    return build_small(name, TASK, ROWS, **{name: options})[0].backbone.network


def text_of(vectors, padding=0):
    """One line."""
    mask = torch.arange(len(vectors) + padding) < len(vectors)
    return Text(
        torch.cat([vectors, torch.zeros(padding, 16)])[None], mask[None], torch.arange(len(mask))[None]
    )


def changed(vectors, place):
    return vectors.index_add(0, torch.tensor([place]), torch.ones(1, 16))


def scores_for(model, *texts):
    return scores_of(model, [Example("", {"text": text}) for text in texts])


@pytest.mark.parametrize("name", SMALL)
def test_empty_short_and_long_texts_get_their_own_scores_in_any_batch(name):
    model, _ = build_small(name, TASK, ROWS)
    for parameter in model.parameters():  # Some start at zero.
        parameter.data += 0.05 * torch.randn_like(parameter)
    texts = ["", "good", "a b c", "very bad " * 4, "a very lovely b " * 3, "c dull " * 40]
    alone = torch.cat([scores_for(model, text) for text in texts])
    torch.testing.assert_close(scores_for(model, *texts), alone, atol=2e-5, rtol=1e-4)
    assert len(alone.unique(dim=0)) == len(texts)


@pytest.mark.parametrize("name", SMALL)
def test_pairs_and_numbers_train(name):
    pairs = zip(EXAMPLES, EXAMPLES[::-1], strict=True)
    rows = [
        Example(a.id, {"sentence1": a.fields["text"], "sentence2": b.fields["text"]}, 2.0) for a, b in pairs
    ]
    model, recipe = build_small(name, find("stsb").task, rows)
    assert scores_of(model, rows).shape == (8, 1)
    assert any(key.startswith("backbone.network") for key in moved_by_a_step(model, recipe, rows))


@pytest.mark.parametrize("most", [8, 9])
def test_a_pair_is_cut_as_an_exports_tokeniser_cuts_it(most):
    tokenizer = build_small("swem", TASK, ROWS)[0].backbone.vectors.tokenizer
    tokenizer.enable_truncation(most)
    for lengths in product([0, 2, 3, 4, 6], repeat=2):
        types = tokenizer.encode(*("a " * count for count in lengths)).type_ids
        assert truncated_lengths(lengths, most - 2) == [types.count(0) - 1, types.count(1) - 1]


def test_with_no_parse_a_trees_words_are_the_tokenisers():
    rows = [Example("", {"text": "good, 很好看"}, "great")]
    (row,) = build_small("tree-lstm", TASK, rows)[0].readout.encode(rows)
    assert list(row.source[0].types) == [0, 1, 2, 3, 4] and len(set(row.source[0].ids)) == 5


def test_the_multichannel_cnn_keeps_one_table_and_its_last_rows_short():
    model, recipe = build_small("cnn-multichannel", TASK, ROWS)
    assert torch.equal(model.backbone.vectors.copy, model.backbone.vectors.table)
    model.readout.layer.weight.data *= 100
    moved = moved_by_a_step(model, recipe, EXAMPLES)
    assert "backbone.vectors.table" in moved and "backbone.vectors.copy" not in moved
    assert model.readout.layer.weight.norm(dim=1).tolist() == pytest.approx([3, 3])


def test_a_recurrent_filter_reads_its_window_alone():
    rnf, x = network("cnn-rnf"), torch.randn(9, 16)
    features, _ = rnf.by_window(text_of(x))
    torch.testing.assert_close(features[0, 2], rnf.filter(x[None, 2:8])[0][0, -1])
    torch.testing.assert_close(rnf.by_window(text_of(changed(x, 1)))[0][0, 2], features[0, 2])


def test_c_lstm_gets_one_unpooled_step_per_window():
    net, x, steps = network("c-lstm"), torch.randn(7, 16), []
    net.lstm.register_forward_pre_hook(lambda _, given: steps.append(given[0][0]))
    net(text_of(x)), net(text_of(changed(x, 4)))
    assert (steps[0] != steps[1]).any(-1).tolist() == [False, False, True, True, True]


def test_the_2d_map_is_pooled_along_both_axes():
    maps = network("blstm-2dcnn", units=300, filters=100).pooled(text_of(torch.randn(20, 16)))
    assert maps.shape == (1, 100, (20 - 2) // 2, 149)


def test_the_lstm_never_looks_ahead_and_both_layers_learn():
    net, x = network("lstm"), torch.randn(6, 16)
    first_four = text_of(x)._replace(mask=(torch.arange(6) < 4)[None])
    torch.testing.assert_close(net(first_four), net(text_of(x[:4])))
    net(first_four)[:, 16:].sum().backward()
    assert all(layer.weight_hh_l0.grad.any() for layer in net.layers)


def test_swem_ignores_order_and_its_maximum_ignores_padding():
    net, x = network("swem", hidden=0), -torch.rand(5, 16) - 0.1
    torch.testing.assert_close(net(text_of(x, padding=3)), net(text_of(x.flip(0))))
    assert (net(text_of(x, padding=3)) < 0).all()


def test_an_upper_cas_layer_reads_the_cell_below_unless_its_share_is_zero():
    x, cells = torch.randn(2, 1, 5, 16)
    upper = network("cas-lstm").ahead[1]
    assert not torch.allclose(upper(x, cells)[0], upper(x, cells + 1)[0])
    plain, stock = network("cas-lstm", share=0).ahead[1], torch.nn.LSTM(16, 16, batch_first=True)
    ours = {
        "weight_ih_l0": plain.from_input.weight,
        "weight_hh_l0": plain.from_state.weight,
        "bias_ih_l0": plain.from_input.bias,
    }
    in_torchs_order = {
        name: torch.cat([weight.chunk(4)[at] for at in (1, 2, 0, 3)]) for name, weight in ours.items()
    }
    stock.load_state_dict(in_torchs_order | {"bias_hh_l0": torch.zeros(64)})
    torch.testing.assert_close(plain(x, cells)[0], stock(x)[0])


def test_the_suffix_states_equal_a_loop_over_slices():
    net, x = network("suffix-bilstm"), torch.randn(5, 16)
    states = net.states(*text_of(x, padding=2)[:2])[0]

    def end(lstm, words):
        return lstm(words[None])[0][0, -1]

    for at in range(5):
        ahead = torch.maximum(end(net.ahead.prefix, x[: at + 1]), end(net.ahead.suffix, x[at:]))
        back = torch.maximum(end(net.back.prefix, x[at:].flip(0)), end(net.back.suffix, x[: at + 1].flip(0)))
        torch.testing.assert_close(states[at], torch.cat([ahead, back]))
    assert not torch.allclose(net.states(*text_of(changed(x, 4))[:2])[0, 0, :16], states[0, :16])


@pytest.mark.parametrize("name", ["cnn-rnf", "suffix-bilstm"])
def test_sharing_a_words_input_products_changes_no_feature_or_gradient(name, monkeypatch):
    net, text, results = network(name), text_of(torch.randn(7, 16), padding=3), []
    for shares in (True, False):
        monkeypatch.setattr(layers, "shares_input_products", lambda _, shares=shares: shares)
        features = net(text)
        results.append([features, *torch.autograd.grad(features.square().sum(), list(net.parameters()))])
    torch.testing.assert_close(*results)


def test_bcns_pools_coincide_on_one_word_and_are_ordered_on_more():
    net, given = network("bcn"), []
    net.integrate.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    first, *rest = net.pooled(text_of(torch.randn(1, 16), padding=2))
    assert not given[0][0, 0, 16:32].any() and all(torch.allclose(first, pool) for pool in rest)
    most, least, mean, _ = net.pooled(text_of(torch.randn(6, 16), padding=2))
    assert (least < mean).all() and (mean < most).all()


def test_nse_writes_where_it_read(monkeypatch):
    slots, written = torch.randn(1, 3, 4), torch.randn(1, 4)
    after = memory.write_memory(slots, torch.tensor([[0.0, 1, 0]]), written)
    torch.testing.assert_close(after, torch.stack([slots[:, 0], written, slots[:, 2]], 1))
    net, text = network("nse"), text_of(torch.randn(4, 16))
    writing = net(text)
    monkeypatch.setattr(memory, "write_memory", lambda slots, *_: slots)
    assert not torch.allclose(net(text), writing)


def test_a_closed_gate_skips_its_word_and_the_second_pass_has_other_gates():
    net, facts, seen = network("dmn"), torch.randn(1, 4, 16), []
    gates = torch.tensor([0.5, 0, 1, 0.3])[None, :, None]
    torch.testing.assert_close(
        net.episode(facts, gates), net.episode(facts[:, [0, 2, 3]], gates[:, [0, 2, 3]])
    )
    net.gate.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    net(text_of(facts[0]))
    assert len(seen) == 2 and not torch.allclose(*seen)


@pytest.mark.parametrize(("reverse", "axis"), [(False, -2), (True, -1)])
def test_couplings_sum_to_one_over_the_right_axis(reverse, axis):
    mask = torch.arange(7) < 5
    capsules, couplings = route(3 * torch.randn(1, 4, 7, 8), mask[None], reverse=reverse)
    totals = couplings[..., :5].sum(axis)
    torch.testing.assert_close(totals, torch.ones_like(totals))
    assert (
        not couplings[..., 5:].any()
        and couplings[..., :5].std() > 0.05
        and (capsule_length(capsules) < 1).all()
    )


def test_capsule_b_scores_by_length_under_the_margin_loss():
    model, _ = build_small("capsule-b", TASK, ROWS)
    run = model(batch_of(model, EXAMPLES[:1]))
    right, wrong = run.outputs[0].tolist()
    assert 0 < right < 1 and torch.equal(run.scores.argmax(-1), run.outputs.argmax(-1))
    assert model.readout.loss(run).item() == pytest.approx(
        max(0, 0.9 - right) ** 2 + max(0, wrong - 0.1) ** 2 / 4, abs=1e-6
    )


def test_mpad_sees_the_graph_and_not_the_sequence():
    model, _ = build_small("mpad", TASK, ROWS)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    same, graph, one, other = scores_for(model, "a b a c a", "a c a b a", "a b", "b a")
    torch.testing.assert_close(same, graph)
    assert not torch.allclose(one, other, atol=1e-3)


def test_reversing_keeps_the_padding_on_the_right():
    x, mask = torch.arange(4.0).view(1, 4, 1), torch.tensor([[True, True, True, False]])
    assert reverse_tokens(x, mask).flatten().tolist() == [2, 1, 0, 3]


def parsed_row(parse):
    return replace(ROWS[-1], parse=parse)


@pytest.mark.parametrize("name", ["tree-lstm", "mv-rnn"])
def test_a_tree_model_follows_the_parse_and_a_phrase_is_the_same_anywhere(name):
    model, _ = build_small(name, TASK, ROWS)
    parses = [
        "(0 (1 (2 a) (2 b)) (2 c))",
        "(0 (2 a) (1 (2 b) (2 c)))",
        "(0 (2 good) (1 (2 a) (2 b)))",
        "(1 (2 a) (2 b))",
    ]
    run = model(batch_of(model, list(map(parsed_row, parses))))
    features, labels, example = run.notes["phrases"]
    assert not torch.allclose(run.scores[0], run.scores[1])
    inner = features[labels == 1]
    torch.testing.assert_close(inner[[0, 2]], run.outputs[3].expand(2, -1))
    assert example.bincount().tolist() == [4, 4, 4, 2]


def test_a_tree_models_loss_sums_over_every_labelled_node_with_a_neutral_output():
    model, _ = build_small("tree-lstm", TASK, ROWS)
    run = model(batch_of(model, [parsed_row("(0 (2 a) (1 b))")]))
    head, features = model.readout, run.notes["phrases"][0]
    leaves = torch.cat([head.layer(features), head.neutral(features)], 1).log_softmax(-1)
    torch.testing.assert_close(
        head.loss(run)[0], -run.scores.log_softmax(-1)[0, 0] - leaves[0, 2] - leaves[1, 1]
    )


def test_each_matrix_of_mv_rnn_acts_on_the_other_words_vector():
    net = network("mv-rnn")
    left, right = net.leaves(torch.randn(2, 16), torch.zeros(2, net.parameters_per_word))[:, None]
    a, b, matrix = left[0, :8], right[0, :8], torch.randn(8, 8)
    torch.testing.assert_close(net.parents(left, right)[0, :8], (net.w @ torch.cat([a, b])).tanh())
    left = torch.cat([a, matrix.flatten()])[None]
    torch.testing.assert_close(net.parents(left, right)[0, :8], (net.w @ torch.cat([a, matrix @ b])).tanh())


def test_a_very_deep_tree_trains():
    model, _ = build_small("tree-lstm", TASK, ROWS)
    model.readout.max_length = 2000
    model.loss(
        batch_of(model, [parsed_row("(0 (0 a) " * 1500 + "(0 b)" + ")" * 1500)]), dropout=0
    ).sum().backward()
    assert (
        model.backbone.vectors.table.grad.to_dense().isfinite().all()
        and not model.backbone._used_balanced_trees
    )
