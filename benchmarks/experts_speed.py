"""Time training with one mixture-of-experts layer against dense training.

    python benchmarks/experts_speed.py

The methods take turns on the same rows, in separate processes. Then the layer's forward pass is timed
alone with 8 and with 16 experts, on real hidden states.
"""

import argparse
import random
import time
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from speed import time_interleaved
from workloads import BatchFn, Setting

from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.forward import Clock
from gluetune.core.model import Model
from gluetune.data.sources import open_dataset
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.tasks.task import Example
from gluetune.training.build import build_model, make_step
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import fit

#: By table, each method and its options.
TABLES: Mapping[str, Mapping[str, Mapping[str, int]]] = {
    "top-1": {"full": {}, "cosine-moe": {"active": 1}, "star": {"active": 1}},
    "defaults": {"full": {}, "cosine-moe": {}, "dynmoe": {}, "star": {}},
}
_BATCH_SIZE, _FORWARD_ROWS, _FORWARD_REPEATS = 32, 400, 7


def build(precision: str, method: str, options: Mapping[str, int], setting: Setting) -> tuple[Model, Recipe]:
    device, pretrained = devices.find_device(setting.device), Pretrained.find(setting.model)
    args = TrainArguments(method=method, options={method: options}, precision=precision)
    recipe = make_recipe(args, setting.task, _BATCH_SIZE, pretrained, device)
    return build_model(recipe, [setting.task], pretrained, device), recipe


def training(precision: str, method: str, options: Mapping[str, int], setting: Setting) -> BatchFn:
    model, recipe = build(precision, method, options, setting)
    step = make_step(model, recipe)
    first_of_an_epoch = Clock(0, 100, steps_per_epoch=100)  # So DynMoE keeps the experts that it began with.
    return lambda rows: next(fit(model, lambda _: rows, step, [first_of_an_epoch]))


def time_training(name: str, precision: str, setting: Setting, rows: Sequence[Example], warm_up: int) -> None:
    batches = [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]
    entries = {partial(training, precision, *arm): batches[warm_up:] for arm in TABLES[name].items()}
    measured = time_interleaved(setting, entries, warm_up=batches[:warm_up])
    print(f"\n| {name} | Rows/s | × full | Peak MB |\n|---|---|---|---|")
    for method, (rate, memory) in zip(TABLES[name], measured, strict=True):
        print(
            f"| {method} | {rate:.1f} | {rate / measured[0].rows_per_second:.2f} | {memory:.0f} |", flush=True
        )


def forward_pass(
    precision: str, setting: Setting, rows: Sequence[Example], experts: int, active: int
) -> tuple[int, Any]:
    """Return the number of tokens in `rows`, and a function that times the layer on the first n."""
    model, _ = build(precision, "cosine-moe", {"experts": experts, "active": active}, setting)
    device = model.device
    (layer,) = model.parts["cosine-moe"].layers.values()
    call: list[Any] = []
    with torch.no_grad(), layer.register_forward_pre_hook(lambda _, given: call.extend(given)):
        model(model.batch(model.readout.encode(rows)), dropout=0)

    def seconds(tokens: int) -> float:
        inner, x, where = call
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=model.bf16):
            layer(inner, x[:tokens], where)
        devices.synchronise(device)
        return time.perf_counter() - started

    return len(call[1]), seconds


def time_forward(precision: str, setting: Setting, rows: Sequence[Example]) -> None:
    print("\n| Active experts | Tokens | ms with 8 | ms with 16 | Ratio |\n|---|---|---|---|---|")
    for active in (1, 4):
        counts, timers = zip(
            *(forward_pass(precision, setting, rows, experts, active) for experts in (8, 16)), strict=True
        )
        for tokens in (size for size in (512, 2048, 4096) if size <= counts[0]):
            repeats = [[timer(tokens) for timer in timers] for _ in range(_FORWARD_REPEATS)]
            few, many = (1000 * median(times) for times in zip(*repeats, strict=True))
            print(f"| {active} | {tokens:,} | {few:.0f} | {many:.0f} | {many / few:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--task", default="glue/cola")
    parser.add_argument("--tables", nargs="+", choices=[*TABLES, "forward"], default=[*TABLES, "forward"])
    parser.add_argument("--steps", type=int, default=6, help="timed steps per method")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps before them")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, dataset = devices.find_device(options.device), open_dataset(options.task)
    print(devices.describe_hardware(device), options.precision)
    setting = Setting(options.model, dataset.task, "", _BATCH_SIZE, options.device)
    sample = partial(random.Random(0).sample, dataset.split("train").examples)
    rows = sample(_BATCH_SIZE * (options.warm_up + options.steps))
    for name in options.tables:
        if name in TABLES:
            time_training(name, options.precision, setting, rows, options.warm_up)
        else:
            devices.keep_freed_memory()
            time_forward(options.precision, setting, sample(_FORWARD_ROWS))


if __name__ == "__main__":
    main()
