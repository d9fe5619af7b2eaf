import pytest
import torch
from torch.testing import assert_close

from gluetune.core.forward import EMBEDDINGS, Site
from gluetune.methods.transfer.pemt import describe, sparsity_loss
from gluetune.tasks.catalog import BENCHMARKS
from tests.support import runs
from tests.support.parts import moved_by_a_step
from tests.support.staged import EXAMPLES, TASK, fill_at_random, lesson_from, seen_at, with_part, write_task
from tests.support.tiny import batch_of, scores_of

OPTIONS = {"rank": 3, "description": "good film"}


def pemt(tiny, family="bert", readout="", *, gated=False):
    model, part, recipe = with_part(tiny(family), "pemt", readout=readout, **OPTIONS)
    part.source_rows, part.source_of_row = torch.empty(5, 32), torch.tensor([0, 0, 1, 1, 1])
    gates = [mixture.gate for mixture in part.mixtures.values()] * gated
    fill_at_random(part.source_rows, *part.mixtures.buffers(), *gates, spread=0.3)
    return model, part, recipe


def experts_of(mixture, a):
    return torch.stack([a @ down.T @ up.T for down, up in zip(mixture.a, mixture.b, strict=True)])


def stock_layer(model, site, a):
    return model.backbone.sites("ffn_out")[site].module(a)


@torch.no_grad()
def test_starts_at_the_mean_of_the_experts_outputs(tiny):
    model, part, _ = pemt(tiny)
    site, mixture = Site("ffn_out", 1), part.mixtures["main_1_ffn_out"]
    ((a, z, _),), _ = seen_at(model, site, batch_of(model, EXAMPLES))
    mixed = stock_layer(model, site, a) + experts_of(mixture, a).mean(0)
    assert_close(z, mixed + mixture.adapter(mixed))
    averaged = stock_layer(model, site, a) + a @ mixture.a.mean(0).T @ mixture.b.mean(0).T
    assert not torch.allclose(mixed, averaged, atol=1e-2)


@torch.no_grad()
@pytest.mark.parametrize("stack", ["main", "decoder"])
def test_a_gate_reads_the_prompt_of_its_own_row(tiny, stack):
    model, part, _ = pemt(tiny, "t5", gated=True)
    site, mixture = Site("ffn_out", 1, stack), part.mixtures[f"{stack}_1_ffn_out"]
    batch, every_gate = batch_of(model, EXAMPLES), []
    contexts, _ = seen_at(model, site if stack == "main" else Site("key", 1, "cross"), batch)
    for a, z, where in seen_at(model, site, batch)[0]:
        for example in where.example.unique():
            context = torch.cat([x[call.example == example] for x, _, call in contexts])[: len(part.prompt)]
            gates, mine = (mixture.gate @ context.mean(0)).softmax(0), where.example == example
            mixed = stock_layer(model, site, a[mine]) + torch.tensordot(
                gates, experts_of(mixture, a[mine]), 1
            )
            assert_close(z[mine], mixed + mixture.adapter(mixed), atol=1e-4, rtol=1e-4)
            every_gate.append(gates)
    assert torch.stack(every_gate).std(0).min() > 1e-4


@pytest.mark.parametrize(("family", "readout"), [("t5", "+head"), ("bart", ""), ("llama", "+prompted")])
def test_neighbours_do_not_reach_a_gate(tiny, family, readout):
    model, _, _ = pemt(tiny, family, readout, gated=True)
    alone = torch.cat([scores_of(model, [example]) for example in EXAMPLES])
    assert_close(scores_of(model, EXAMPLES), alone, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_prompt_attends_to_each_source_apart(tiny):
    model, part, _ = pemt(tiny)

    def fed():
        return seen_at(model, EMBEDDINGS, batch_of(model, EXAMPLES[:1]))[0][0][1][: len(part.prompt)]

    attended = sum((part.prompt @ source.T).softmax(-1) @ source for source in part.source_rows.split([2, 3]))
    assert_close(fed(), part.prompt + attended)
    part.source_rows, part.source_of_row = part.source_rows[:2], torch.tensor([0, 1])
    assert_close(fed(), part.prompt + part.source_rows.sum(0))


def test_sparsity_loss():
    assert sparsity_loss(torch.tensor([[0.75, 0.25]]), torch.tensor([[1.0, 0.0]])) == 0.25


@torch.no_grad()
def test_the_term_is_a_tenth_of_the_layers_mean_over_real_tokens(tiny):
    model, part, _ = pemt(tiny, "mpnet")
    losses = []
    for layer, mixture in enumerate(part.mixtures.values()):
        seen, run = seen_at(model, Site("ffn_out", layer), batch_of(model, EXAMPLES))
        a, z = (torch.cat([call[side] for call in seen]) for side in (0, 1))
        losses.append(1 - torch.cosine_similarity(z, experts_of(mixture, a), -1).mean())
    assert_close(part.term(model, run), 0.1 * sum(losses) / 2)


def test_a_step_moves_gates_prompt_adapters_and_norms_and_no_source(tiny):
    model, _, recipe = pemt(tiny, "t5")
    moved = moved_by_a_step(model, recipe, EXAMPLES)
    assert {
        "pemt.prompt",
        "pemt.mixtures.main_0_ffn_out.gate",
        "pemt.mixtures.decoder_1_ffn_out.gate",
    } <= moved
    assert any("adapter" in name for name in moved)
    assert all("layer_norm" in name for name in moved if name.startswith("backbone"))
    assert not any(name.endswith((".a", ".b", "source_rows")) for name in moved)


def test_takes_each_sources_experts_and_prompt(train, tiny, tmp_path):
    trained = [
        train(
            write_task(tmp_path, name),
            method="pemt-source",
            options={"pemt-source": {"rank": 3, "description": words}},
            out=f"run-{name}",
            seed=len(words),
        )
        for name, words in (("meals", "a meal"), ("trips", "a very good trip"))
    ]
    model, part, _ = with_part(tiny("bert"), "pemt", **OPTIONS)
    part.prepare(model, lesson_from(*trained))
    for source, learned in enumerate(map(runs.weights, trained)):
        assert part.source_rows[part.source_of_row == source].equal(learned["pemt-source.prompt"])
        assert (
            part.mixtures["main_1_ffn_out"].b[source].equal(learned["pemt-source.experts.main_1_ffn_out.b"])
        )


def test_a_source_starts_from_its_description_and_two_random_factors(tiny):
    model, part, _ = with_part(tiny("t5"), "pemt-source", None, **OPTIONS)
    ids = [*model.backbone.tokenise("good film"), model.backbone.tokenizer.eos_token_id]
    assert part.prompt.equal(model.backbone.embed(torch.tensor(ids)))
    assert all(expert.a.any() and expert.b.any() and expert.scale == 1 for expert in part.experts.values())


def test_descriptions_come_from_the_task():
    assert describe(TASK) == "Given text, the task is to choose among great, terrible."
    assert describe(BENCHMARKS["glue/mnli"].task).startswith("Given premise and hypothesis, the task is to")
