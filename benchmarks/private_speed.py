"""Time a DP-SGD step of LoRA against a non-private step, and against Opacus with peft.

    python benchmarks/private_speed.py

All get the same shuffled batches, because Poisson batches cannot be sorted by length. All run in the
machine's fastest precision, and Opacus in fp32 too. gluetune's private step includes writing its ledger.
"""

import argparse
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import workloads
from speed import time_interleaved
from workloads import BatchFn, Setting

from gluetune.core import devices
from gluetune.data.sources import open_dataset
from gluetune.privacy.accountant import Event
from gluetune.privacy.ledger import Ledger, Shard
from gluetune.tasks.task import Example


def private_training(ledger: Ledger, precision: str, setting: Setting) -> BatchFn:
    step = workloads.gluetune_training(setting, private=True, precision=precision)

    def run_batch(rows: Sequence[Example]) -> None:
        step(rows)
        ledger.charge("timing", Shard(), Event(1.0, 0.01, 1))

    return run_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10, help="timed steps per system")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps before them")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, dataset, size = devices.find_device(options.device), open_dataset("glue/sst2"), options.batch_size
    precision = "bf16" if devices.bf16_is_fast(device) else "fp32"  # Once, so that every process agrees.
    print(devices.describe_hardware(device), precision, "\n")
    rows = random.Random(0).sample(dataset.split("train").examples, size * (options.steps + options.warm_up))
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    opacus = partial(workloads.stock_training, private=True)
    with TemporaryDirectory() as folder:
        systems = {
            "gluetune, private": partial(private_training, Ledger(Path(folder, "ledger.sqlite")), precision),
            "gluetune, not private": partial(workloads.gluetune_training, precision=precision),
            "Opacus and peft, fp32": opacus,
            "Opacus and peft, best precision": partial(opacus, bf16=precision == "bf16"),
        }
        measured = time_interleaved(
            Setting(options.model, dataset.task, "lora", size, options.device),
            dict.fromkeys(systems.values(), batches[options.warm_up :]),
            batches[: options.warm_up],
        )
    print("| System | Rows/s | gluetune's private step, as a multiple | Peak MB |\n|---|---|---|---|")
    for name, (rate, memory) in zip(systems, measured, strict=True):
        print(f"| {name} | {rate:.1f} | {measured[0].rows_per_second / rate:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
