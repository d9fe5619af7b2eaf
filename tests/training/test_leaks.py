"""A pass frees its tensors when it ends, so that a long run needs no more memory than a short one."""

import pytest
import torch

import gluetune
from tests.support.garbage import tensors_left_by_steps, tensors_left_in_cycles


def test_a_cycle_is_found_and_a_freed_tensor_is_not():
    with tensors_left_in_cycles() as shapes:
        cycle = [torch.ones(3)]
        cycle.append(cycle)
        del cycle
        torch.ones(5)
    assert shapes == [(3,)]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "recompute": True},
        {"precision": "bf16", "method": "lora", "micro_batch_size": 1},
        {"method": "lora", "epsilon": 3, "classes": "great,terrible"},
        {"method": "lora", "simulate_clients": 2, "rounds": 2, "local_steps": 3},
        {"family": "llama", "method": "lora", "recompute": True},
        {"family": "t5", "recompute": True},
    ],
    ids=str,
)
def test_training_leaves_no_tensor_to_the_garbage_collector(train, options):
    assert tensors_left_by_steps(lambda: train(**options)) == []


@pytest.mark.parametrize(
    ("family", "method"), [("bert", "full"), ("bert", "lora"), ("t5", "full"), ("llama", "icl")]
)
def test_prediction_leaves_no_tensor_to_the_garbage_collector(train, family, method):
    run = gluetune.load(train(family=family, method=method).path)
    run.predict(["the film was good"])
    with tensors_left_in_cycles() as shapes:
        run.predict(["the film was bad", "a good film"])
    assert shapes == []
