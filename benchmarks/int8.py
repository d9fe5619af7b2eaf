"""Compare `--precision int8` with fp32: the time of a step, the time of prediction, and scores.

    python benchmarks/int8.py [steps] [prediction] [scores]

Systems take turns on the same rows in separate processes, as in speed.py. On a busy machine, `--cpu-time`
counts CPU seconds on one thread in place of the wall clock. Each result is saved in `--out`, so a second call
skips the finished ones.
"""

import argparse
import json
import logging
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import transformers
import workloads
from workloads import BatchFn, Setting

import gluetune
from gluetune.data.sources import open_dataset
from gluetune.pipeline.opening import open_model
from gluetune.recipes.arguments import Runtime
from gluetune.tasks.task import Example

BATCH_SIZES = {"glue/sst2": 32, "glue/rte": 16}
INTENTS = str(Path(os.environ.get("GLUETUNE_DATA", ""), "own", "intents"))
#: By task, the rows that are trained on for one epoch, and the learning rate.
SCORED = {"glue/sst2": (2000, 5e-4), "glue/mrpc": (1600, 5e-4), INTENTS: (4000, 2e-3)}
PRECISIONS = ("fp32", "int8")
PARTS = ("steps", "prediction", "scores")
_system: list[BatchFn] = []


def saved(
    options: argparse.Namespace, name: str, measure: Callable[[], dict[str, float]]
) -> dict[str, float]:
    """Return the result called `name`, and measure it first unless it is in `--out`."""
    file = options.out / f"{name}.json"
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def _start(build: Callable[[], BatchFn]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _system.append(build())


def _seconds(rows: Sequence[Example], clock: Callable[[], float]) -> float:
    started = clock()
    _system[0](rows)
    return clock() - started


def rates(
    systems: Mapping[str, Callable[[], BatchFn]], batches: Sequence[Sequence[Example]], cpu_time: bool
) -> dict[str, float]:
    """Return each system's rows per second over `batches`, of which the first is an untimed warm-up."""
    clock = time.process_time if cpu_time else time.perf_counter
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in systems}
        for name, pool in pools.items():
            pool.submit(_start, systems[name]).result()
        turns = [
            {name: pools[name].submit(_seconds, rows, clock).result() for name in pools} for rows in batches
        ]
    return {name: sum(map(len, batches[1:])) / sum(turn[name] for turn in turns[1:]) for name in systems}


def steps(options: argparse.Namespace) -> None:
    print(f"\n| Task | fp32, rows per {options.unit} | int8 | Speed-up |\n|---|--:|--:|--:|")
    for name, size in BATCH_SIZES.items():
        dataset = open_dataset(name)
        rows = random.Random(0).sample(dataset.split("train").examples, size * (1 + options.steps))
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        setting = Setting(options.model, dataset.task, "lora", size, "cpu")
        systems = {each: partial(workloads.gluetune_training, setting, precision=each) for each in PRECISIONS}
        key = f"steps-{Path(options.model).name}-{Path(name).name}-{options.steps}-{options.unit}"
        result = saved(options, key, partial(rates, systems, batches, options.cpu_time))
        fp32, int8 = result["fp32"], result["int8"]
        print(f"| {name} | {fp32:.1f} | {int8:.1f} | {int8 / fp32:.2f} |", flush=True)


def _predictor(setting: Setting, precision: str) -> BatchFn:
    return open_model(setting.model, Runtime(device="cpu", precision=precision), {}).predictor(setting.task)


def prediction(options: argparse.Namespace) -> None:
    dataset, model = open_dataset("glue/sst2"), options.classifier
    rows = dataset.split("validation").examples
    setting = Setting(model, dataset.task, "", 32, "cpu")
    systems = {"pipeline": partial(workloads.pipeline_prediction, setting)}
    systems |= {each: partial(_predictor, setting, each) for each in PRECISIONS}
    batches = [rows[:32], rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    key = f"prediction-{Path(model).name}"
    speed = saved(options, f"{key}-{options.unit}", partial(rates, systems, batches, options.cpu_time))
    accuracy = saved(
        options,
        f"{key}-accuracy",
        lambda: {each: gluetune.evaluate(model, "glue/sst2", precision=each).score for each in PRECISIONS},
    )
    print(f"\n| System | Rows per {options.unit} | × pipeline | Accuracy |\n|---|--:|--:|--:|")
    for name, rate in speed.items():
        score = f"{accuracy[name]:.2f}" if name in accuracy else ""
        print(f"| {name} | {rate:.1f} | {rate / speed['pipeline']:.2f} | {score} |", flush=True)


def _train(model: str, name: str, precision: str, seed: int) -> dict[str, float]:
    rows, rate = SCORED[name]
    given = {"limit": rows, "lr": rate, "epochs": 1, "batch_size": 16, "seed": seed, "precision": precision}
    with TemporaryDirectory() as folder:
        started = time.process_time()
        run = gluetune.train(name, model=model, method="lora", validation=0, out=Path(folder, "run"), **given)
        return {"score": gluetune.evaluate(run, name).score, "cpu_seconds": time.process_time() - started}


def scores(options: argparse.Namespace) -> None:
    found: dict[tuple[str, str], list[float]] = {(name, each): [] for name in SCORED for each in PRECISIONS}
    for seed in options.seeds:
        for name, precision in found:
            key = f"score-{Path(options.model).name}-{Path(name).name}-{precision}-{seed}"
            result = saved(options, key, partial(_train, options.model, name, precision, seed))
            found[name, precision].append(result["score"])
    print("\n| Task | Rows | fp32, by seed | int8, by seed | int8 − fp32 |\n|---|--:|--:|--:|--:|")
    gaps = {name: fmean(found[name, "int8"]) - fmean(found[name, "fp32"]) for name in SCORED}
    for name, (rows, _) in SCORED.items():
        by_seed = " | ".join(", ".join(f"{score:.1f}" for score in found[name, each]) for each in PRECISIONS)
        print(f"| {Path(name).name} | {rows:,} | {by_seed} | {gaps[name]:+.2f} |")
    print(f"| Mean | | | | {fmean(gaps.values()):+.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--steps", type=int, default=6, help="timed steps per system")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/int8"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    options.unit = "CPU-second" if options.cpu_time else "second"
    if options.cpu_time:
        os.environ["OMP_NUM_THREADS"] = "1"  # The timed processes start after this.
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    options.out.mkdir(parents=True, exist_ok=True)
    for part in (steps, prediction, scores):
        if part.__name__ in (options.parts or PARTS):
            part(options)


if __name__ == "__main__":
    main()
