from pathlib import Path

import pytest
import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.recipes.arguments import TrainArguments
from gluetune.studies.design import read_design
from gluetune.training.defaults import make_recipe
from tests.support.tiny import separable

TASK, _ = separable()


@pytest.fixture
def recipe(tiny):
    def make(rows, **options):
        args = TrainArguments(method="lora", epsilon=3, precision="fp32", **options)
        return make_recipe(args, TASK, rows, Pretrained.find(tiny("bert")), torch.device("cpu"))

    return make


@pytest.mark.parametrize(
    ("rows", "epochs", "batch_size", "steps"),
    [
        (67_349, None, 1024, 264),
        (67_349, 1, 256, 264),
        (392_702, None, 2048, 576),
        (1000, None, 32, 256),
        (8, None, 8, 20),
    ],
)
def test_a_private_batch_is_as_large_as_a_few_hundred_steps_allow(recipe, rows, epochs, batch_size, steps):
    made = recipe(rows, epochs=epochs)
    assert (made.batch_size, made.steps) == (batch_size, steps)


def test_a_longer_private_run_gets_a_lower_rate_unless_one_is_given(recipe):
    usual = recipe(1000, steps=256).lr
    rates = [recipe(1000, steps=steps).lr / usual for steps in (1, 64, 1024)]
    assert rates == pytest.approx([2, 2, 0.5], rel=0.05)
    assert recipe(1000, steps=1024, lr=0.1).lr == 0.1


def test_the_example_study_crosses_methods_budgets_and_splits():
    design = read_design(Path(__file__).parents[2] / "examples/studies/private-federated.toml")
    arms = {
        (
            cell.task_group.name,
            candidate["method"],
            candidate.get("epsilon"),
            candidate.get("federation.split"),
        )
        for cell in design.cells
        for candidate in cell.candidates
    }
    assert len(arms) == len(design.cells) == 4 * 6 * 5 * 2
    assert all(cell.candidates[0]["federation.share"] == 0.2 for cell in design.cells)
