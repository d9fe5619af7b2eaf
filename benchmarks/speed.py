"""Time gluetune beside transformers with peft: python benchmarks/speed.py

Stock is transformers and peft in fp32, padded per batch. Tuned adds the machine's best precision and
batches sorted by length. Each system has its own process, so that its peak memory is its own, and they
take turns on the same rows, so that a change in the machine's speed meets them all.
"""

import argparse
import random
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import contenders
import limit
import torch
import transformers
from contenders import Setting, Turn

import gluetune
from gluetune.core import devices
from gluetune.data.sources import open_dataset
from gluetune.tasks.task import Example

BATCH_SIZES = {"glue/sst2": 32, "glue/rte": 16}
Batches = Sequence[Sequence[Example]]


class Measured(NamedTuple):
    rows_per_second: float
    peak_memory_mb: float


class Worker:
    """The one contender of a child process."""

    turn: Turn
    device: torch.device

    @classmethod
    def start(cls, build: Callable[[Setting], Turn], setting: Setting) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        cls.turn, cls.device = build(setting), devices.find_device(setting.device)

    @classmethod
    def time(cls, rows: Sequence[Example]) -> tuple[float, float]:
        began = time.perf_counter()
        cls.turn(rows)
        devices.synchronise(cls.device)
        return time.perf_counter() - began, devices.peak_memory_mb(cls.device)


def race(
    setting: Setting, entries: Mapping[Callable[[Setting], Turn], Batches], warm_up: Batches
) -> list[Measured]:
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in entries]
        for started in [
            pool.submit(Worker.start, build, setting) for pool, build in zip(pools, entries, strict=True)
        ]:
            started.result()
        turns = [
            [pool.submit(Worker.time, rows).result() for pool, rows in zip(pools, batches, strict=True)]
            for batches in zip(*([*warm_up, *own] for own in entries.values()), strict=True)
        ]
    timed = zip(entries.values(), zip(*turns[len(warm_up) :], strict=True), strict=True)
    return [
        Measured(sum(map(len, batches)) / sum(seconds for seconds, _ in own), own[-1][1])
        for batches, own in timed
    ]


def time_training(options: argparse.Namespace, name: str, method: str, most: float) -> None:
    """`most` is the machine's limit, in operations a second."""
    dataset, size = open_dataset(name), BATCH_SIZES[name]
    rows = random.Random(0).sample(dataset.split("train").examples, size * options.steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(*contenders.texts(dataset.task, rows), truncation=True).input_ids
    length = {row.id: len(ids) for row, ids in zip(rows, tokens, strict=True)}
    shuffled, by_length = (
        [order[start : start + size] for start in range(0, len(rows), size)]
        for order in (rows, sorted(rows, key=lambda row: length[row.id]))
    )
    entries = {
        contenders.stock_training: shuffled,
        contenders.tuned_training: by_length,
        contenders.gluetune_training: shuffled,
    }
    setting = Setting(options.model, dataset.task, method, size, options.device)
    stock, tuned, ours = race(setting, entries, warm_up=by_length[:1] * options.warm_up)
    # Sorting a whole split would leave less padding than sorting these few rows does.
    padding = 1 - sum(length.values()) / sum(size * length[batch[-1].id] for batch in by_length)
    config = transformers.AutoConfig.from_pretrained(options.model)
    useful = limit.useful_operations(config, method, list(length.values())) / len(rows) * ours.rows_per_second
    print(
        f"| {name} | {method} | {stock.rows_per_second:.1f} | {tuned.rows_per_second:.1f} "
        f"| {ours.rows_per_second:.1f} | {ours.rows_per_second / stock.rows_per_second:.2f} "
        f"| {ours.rows_per_second / tuned.rows_per_second:.2f} | {padding:.0%} | {useful / most:.0%} "
        f"| {stock.peak_memory_mb:.0f} / {tuned.peak_memory_mb:.0f} / {ours.peak_memory_mb:.0f} |",
        flush=True,
    )


def time_prediction(options: argparse.Namespace) -> None:
    dataset = open_dataset("glue/sst2")
    rows = dataset.split("validation").examples
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    setting = Setting(options.classifier, dataset.task, "", 32, options.device)
    systems = {"pipeline": contenders.pipeline_prediction, "gluetune": contenders.gluetune_prediction}
    with TemporaryDirectory() as folder:
        if devices.find_device(options.device).type == "cpu":
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Children inherit our peak memory.
                export = pool.submit(int8_export, options.classifier, Path(folder)).result()
            systems["Its int8 export"] = partial(contenders.export_prediction, export)
        measured = race(setting, dict.fromkeys(systems.values(), halves), [rows[:32]] * options.warm_up)
    print("\n| System | Predicted rows/s | × pipeline | Peak MB |\n|---|--:|--:|--:|")
    for name, (rate, peak) in zip(systems, measured, strict=True):
        print(f"| {name} | {rate:.1f} | {rate / measured[0].rows_per_second:.2f} | {peak:.0f} |")


def int8_export(classifier: str, folder: Path) -> Path:
    """A run of no steps keeps the checkpoint's own head."""
    unchanged = {"method": "full", "steps": 0, "validation": 0, "limit": 32}
    run = gluetune.train("glue/sst2", model=classifier, out=folder / "run", **unchanged)
    gluetune.export(run, format="onnx", quantize="int8", out=folder / "int8")
    return folder / "int8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--tasks", nargs="*", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--methods", nargs="*", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--steps", type=int, default=6, help="timed steps per system")
    parser.add_argument("--warm-up", type=int, default=1, help="untimed steps before them")
    parser.add_argument("--device")
    options = parser.parse_args()
    device = devices.find_device(options.device)
    most = limit.operations_per_second(device)
    print(devices.describe_hardware(device), f"fast bf16: {devices.bf16_is_fast(device)}")
    print(f"The limit: {most / 1e9:,.0f} GFLOP/s\n")
    print("| Task | Method | Stock rows/s | Tuned | gluetune | × stock | × tuned ", end="")
    print("| Tuned's padding | Of the limit | Peak MB |\n" + "|---" * 10 + "|")
    for name in options.tasks:
        for method in options.methods:
            time_training(options, name, method, most)
    time_prediction(options)


if __name__ == "__main__":
    main()
