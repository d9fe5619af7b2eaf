import math
from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest
import torch

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.forward import Clock
from gluetune.recipes.arguments import TrainArguments
from gluetune.training.build import add_training_parts, build_model, make_sampler, make_step
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import fit
from tests.support import runs
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
TASKS = [replace(TASK, name=f"{count}-way", classes=(*TASK.classes, *"abc")[:count]) for count in (2, 3, 5)]


def rows_of(task, copies=1):
    return [
        replace(row, id=f"{task.name} {row.id} {copy}", task=task.name)
        for row in EXAMPLES
        for copy in range(copies)
    ]


def joint(folder, method):
    pretrained, args = (
        Pretrained.find(folder),
        TrainArguments(method=method, precision="fp32", batch_size=4, lr=0.01),
    )
    recipe = make_recipe(args, TASKS[0], 8, pretrained, torch.device("cpu"), extra_tasks=TASKS[1:])
    return add_training_parts(build_model(recipe, TASKS, pretrained), recipe), recipe


def heads(model):
    return [readout.layer.weight.detach().clone() for readout in model.readouts.values()]


def test_an_mt_dnn_step_leaves_the_other_heads_alone_despite_momentum(tiny):
    model, recipe = joint(tiny("bert"), "mt-dnn")
    step = make_step(model, recipe)
    steps = fit(model, lambda clock: rows_of(TASKS[clock.step]), step, [Clock(0, 9), Clock(1, 9)])
    next(steps)
    before, table = heads(model), model.backbone.word_embeddings.weight.detach().clone()
    next(steps)
    assert list(map(torch.equal, before, heads(model))) == [True, False, True]
    assert not torch.equal(table, model.backbone.word_embeddings.weight)
    assert any(key.endswith("/exp_inf") for key in step.state())  # Adamax's.


def test_an_mt_dnn_epoch_takes_every_batch_once_and_interleaves_them(tiny):
    rows = rows_of(TASKS[0], 6) + rows_of(TASKS[1], 2)
    sampler = make_sampler(joint(tiny("bert"), "mt-dnn")[1], rows)
    batches = [sampler(Clock(step, 16)) for step in range(16)]
    assert Counter(row.id for batch in batches for row in batch) == Counter(row.id for row in rows)
    assert all(len({row.task for row in batch}) == 1 for batch in batches)
    assert len(list(groupby(batch[0].task for batch in batches))) > 3


def test_mt_dnn_needs_several_tasks(train):
    with pytest.raises(gluetune.UsageError, match="mt-dnn needs several tasks"):
        train(method="mt-dnn")


def test_distilled_mt_dnn_gives_each_task_its_own_teacher_or_none(train, reviews, remarks, teacher):
    run = train((reviews, remarks), method="mt-dnn+distill", teacher=teacher())
    options = runs.record(run)["recipe"]["pieces"]["term"]["distill"]
    assert (options["hard"], options["soft"], options["temperature"]) == (0.5, 0.5, 1)
    assert len(run.protocol.teachers) == 1
    with pytest.raises(gluetune.UsageError, match="two teachers"):
        train((reviews, remarks), out="other", method="mt-dnn+distill", teacher=[teacher(), teacher()])


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_muppet_makes_an_even_guess_cost_one(tiny, task):
    model = joint(tiny("bert"), "muppet")[0].for_task(task.name)
    model.readout.layer.weight.data.zero_()
    torch.testing.assert_close(model.loss(batch_of(model, EXAMPLES), dropout=None), torch.ones(8))


def test_one_muppet_step_moves_every_head(tiny):
    model, recipe = joint(tiny("bert"), "muppet")
    sampler = make_sampler(
        recipe.model_copy(update={"batch_size": 24}), [row for task in TASKS for row in rows_of(task)]
    )
    before = heads(model)
    next(fit(model, sampler, make_step(model, recipe), [Clock(0, 1)]))
    assert not any(map(torch.equal, before, heads(model)))


def test_a_slice_head_learns_from_its_members_alone(tiny):
    def gradients(method, **options):
        model, _ = build(tiny("bert"), TASK, method, options=options)
        loss = model.loss(batch_of(model, EXAMPLES), dropout=None).mean()
        loss.backward()
        assert math.isfinite(loss.item())
        return model, model.backbone.word_embeddings.weight.grad

    _, plain = gradients("full")
    model, unsliced = gradients("metal", metal={"slices": "but,ver"})
    assert torch.equal(plain, unsliced) and all(
        weight.grad is None for weight in model.parts["metal"].parameters()
    )
    model, sliced = gradients("metal", metal={"slices": "but,VERY"})
    assert not torch.allclose(plain, sliced)
    assert [head.weight.grad is None for head in model.parts["metal"].heads[0]] == [True, False]


@pytest.mark.parametrize("method", ["metal", "subregweigh"])
def test_what_needs_a_head_gets_one_on_t5(tiny, method):
    assert list(build(tiny("t5"), TASK, method)[1].pieces["readout"]) == ["head"]
