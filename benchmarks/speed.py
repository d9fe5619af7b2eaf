"""Time gluetune's training and prediction against transformers with peft.

    python benchmarks/speed.py

The stock baseline runs in fp32 with dynamic padding. The tuned baseline adds the machine's fastest precision
and batches sorted by length over the whole split. Each system has a separate process, so that its peak memory
can be measured. They take turns, so that a change in the machine's speed affects all alike. The tuned
baseline has other rows than the rest, so its rate is scaled to the same number of tokens.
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

import flops
import torch
import transformers
import workloads
from workloads import BatchFn, Setting

import gluetune
from gluetune.core import devices
from gluetune.data.sources import open_dataset
from gluetune.tasks.task import Example

BATCH_SIZES = {"glue/sst2": 32, "glue/rte": 16}
Batches = Sequence[Sequence[Example]]


class Measurement(NamedTuple):
    rows_per_second: float
    peak_memory_mb: float


class Worker:
    """Holds the one system that a child process times."""

    run_batch: BatchFn
    device: torch.device

    @classmethod
    def start(cls, build: Callable[[Setting], BatchFn], setting: Setting) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        cls.run_batch, cls.device = build(setting), devices.find_device(setting.device)

    @classmethod
    def time(cls, rows: Sequence[Example]) -> tuple[float, float]:
        started = time.perf_counter()
        cls.run_batch(rows)
        devices.synchronise(cls.device)
        return time.perf_counter() - started, devices.peak_memory_mb(cls.device)


def time_interleaved(
    setting: Setting, entries: Mapping[Callable[[Setting], BatchFn], Batches], warm_up: Batches
) -> list[Measurement]:
    """Time several systems in separate processes, one batch each in turn.

    Args:
        setting: What every system is built with.
        entries: For each system's builder, its timed batches. All have the same number of batches.
        warm_up: The untimed batches that every system processes first.

    Returns:
        Each system's throughput and peak memory, in the order of `entries`.
    """
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in entries]
        for started in [
            pool.submit(Worker.start, build, setting) for pool, build in zip(pools, entries, strict=True)
        ]:
            started.result()
        results: list[list[tuple[float, float]]] = [[] for _ in entries]
        for batches in zip(*([*warm_up, *timed] for timed in entries.values()), strict=True):
            for pool, rows, system_results in zip(pools, batches, results, strict=True):
                system_results.append(pool.submit(Worker.time, rows).result())
    measurements = []
    for batches, system_results in zip(entries.values(), results, strict=True):
        seconds, peaks = zip(*system_results[len(warm_up) :], strict=True)
        measurements.append(Measurement(sum(map(len, batches)) / sum(seconds), peaks[-1]))
    return measurements


def time_training(options: argparse.Namespace, name: str, method: str, peak_flops: float) -> None:
    """Time the two baselines and gluetune on one task and method, and print a row of the table."""
    dataset, size = open_dataset(name), BATCH_SIZES[name]
    examples, tokenizer = (
        dataset.split("train").examples,
        transformers.AutoTokenizer.from_pretrained(options.model),
    )
    tokens = tokenizer(*workloads.texts(dataset.task, examples), truncation=True).input_ids
    length = {row.id: len(ids) for row, ids in zip(examples, tokens, strict=True)}
    rows = random.Random(0).sample(examples, size * options.steps)
    shuffled = [rows[start : start + size] for start in range(0, len(rows), size)]
    # The tuned baseline's batches are spread evenly over those of the whole sorted split.
    ranked = sorted(examples, key=lambda row: length[row.id])
    starts = (int((step + 0.5) / options.steps * (len(ranked) - size)) for step in range(options.steps))
    by_length = [ranked[start : start + size] for start in starts]
    entries = {
        workloads.stock_training: shuffled,
        workloads.tuned_training: by_length,
        partial(workloads.gluetune_training, compile=options.compile): shuffled,
    }
    setting = Setting(options.model, dataset.task, method, size, options.device)
    stock, tuned, ours = time_interleaved(setting, entries, warm_up=shuffled[:1] * options.warm_up)
    sorted_tokens, random_tokens = (
        sum(length[row.id] for batch in batches for row in batch) for batches in (by_length, shuffled)
    )
    tuned = tuned._replace(rows_per_second=tuned.rows_per_second * sorted_tokens / random_tokens)
    config = transformers.AutoConfig.from_pretrained(options.model)
    useful = (
        flops.useful_flops(config, method, [length[row.id] for row in rows])
        / len(rows)
        * ours.rows_per_second
    )
    print(
        f"| {name} | {method} | {stock.rows_per_second:.1f} | {tuned.rows_per_second:.1f} "
        f"| {ours.rows_per_second:.1f} | {ours.rows_per_second / stock.rows_per_second:.2f} "
        f"| {ours.rows_per_second / tuned.rows_per_second:.2f} | {useful / peak_flops:.0%} "
        f"| {stock.peak_memory_mb:.0f} / {tuned.peak_memory_mb:.0f} / {ours.peak_memory_mb:.0f} |",
        flush=True,
    )


def time_prediction(options: argparse.Namespace) -> None:
    dataset = open_dataset("glue/sst2")
    rows = dataset.split("validation").examples
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    setting = Setting(options.classifier, dataset.task, "", 32, options.device)
    systems = {
        "pipeline": workloads.pipeline_prediction,
        "Tuned": workloads.tuned_prediction,
        "gluetune": workloads.gluetune_prediction,
    }
    with TemporaryDirectory() as folder:
        if devices.find_device(options.device).type == "cpu":
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Children inherit our peak memory.
                export = pool.submit(int8_export, options.classifier, Path(folder)).result()
            systems["Its int8 export"] = partial(workloads.export_prediction, export)
        measured = time_interleaved(
            setting, dict.fromkeys(systems.values(), halves), [rows[:32]] * options.warm_up
        )
    print("\n| System | Predicted rows/s | × pipeline | × tuned | Peak MB |\n|---|--:|--:|--:|--:|")
    for name, (rate, peak) in zip(systems, measured, strict=True):
        ratios = " | ".join(f"{rate / baseline.rows_per_second:.2f}" for baseline in measured[:2])
        print(f"| {name} | {rate:.1f} | {ratios} | {peak:.0f} |")


def int8_export(classifier: str, folder: Path) -> Path:
    """Export a Hub classifier to int8 ONNX, through a run of zero steps that keeps its head."""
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
    parser.add_argument("--compile", action="store_true", help="compile gluetune's blocks")
    parser.add_argument("--device")
    options = parser.parse_args()
    device = devices.find_device(options.device)
    peak_flops = flops.peak_flops_per_second(device)
    print(devices.describe_hardware(device), f"fast bf16: {devices.bf16_is_fast(device)}")
    print(f"Peak: {peak_flops / 1e9:,.0f} GFLOP/s\n")
    print("| Task | Method | Stock rows/s | Tuned | gluetune | × stock | × tuned ", end="")
    print("| Utilisation | Peak MB |\n" + "|---" * 9 + "|")
    for name in options.tasks:
        for method in options.methods:
            time_training(options, name, method, peak_flops)
    time_prediction(options)


if __name__ == "__main__":
    main()
