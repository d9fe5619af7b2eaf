"""Check the zeroth-order methods' default learning rates against multiples of them.

    python benchmarks/forward_rates.py

Each cell is the loss on held-out training rows after training at that learning rate.
"""

import argparse

from forward_table import OPTIMIZERS, steps_of

from gluetune import RunError
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import find_device
from gluetune.core.inference import score_table
from gluetune.core.model import Model
from gluetune.data.dataset import Split
from gluetune.data.sampling import hold_out
from gluetune.data.sources import open_dataset
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.training.build import build_model, clocks, make_sampler, make_step
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import fit
from gluetune.training.measuring import measure_rate


def loss_on(model: Model, rows: Split) -> str:
    scores, answer = score_table(model, rows.examples)[0], model.readout.answer
    return f"{answer.loss(scores, answer.gold(rows.examples)).mean():.3f}"


def loss_after_training(model: Model, recipe: Recipe, training: Split, held_out: Split) -> str:
    try:
        for _ in fit(
            model, make_sampler(recipe, training.examples), make_step(model, recipe), clocks(recipe)
        ):
            pass
        return loss_on(model, held_out)
    except RunError:
        return "diverged"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="glue/sst2")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument(
        "--methods", nargs="+", default=[*OPTIMIZERS, *(f"{step}+lora" for step in OPTIMIZERS)]
    )
    parser.add_argument("--factors", nargs="+", type=float, default=[0.2, 1, 5])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=400, help="how many are held out")
    options = parser.parse_args()
    dataset, pretrained, device = (
        open_dataset(options.task),
        Pretrained.find(options.model),
        find_device(None),
    )
    task = dataset.task
    training, held_out = hold_out(task, dataset.split("train"), 0.5, 0, name="holdout", at_most=options.rows)

    def untrained(recipe: Recipe) -> Model:
        return build_model(recipe, [task], pretrained, device)

    print("| Method | Default rate |", *(f"× {factor:g} |" for factor in options.factors))
    print("|---" + "|--:" * (1 + len(options.factors)) + "|")
    for method in options.methods:
        args = TrainArguments(method=method, steps=steps_of(method, options.steps), batch_size=16)
        recipe = make_recipe(args, task, len(training), pretrained, device)
        lr = measure_rate(untrained(recipe), recipe, training.examples)
        recipes = (recipe.model_copy(update={"lr": factor * lr}) for factor in options.factors)
        losses = [loss_after_training(untrained(scaled), scaled, training, held_out) for scaled in recipes]
        print(f"| `{method}` | {lr:g} | {' | '.join(losses)} |", flush=True)
    print(f"\nUntrained: {loss_on(untrained(recipe), held_out)}")


if __name__ == "__main__":
    main()
