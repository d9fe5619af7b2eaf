"""Measure the overhead of a training step, which is what limits a GPU on short rows, without a GPU.

    python benchmarks/thin_model.py [--compile]

The thin model is RoBERTa-base with a width of 24. In batches of 4 on one thread, its step is nearly all
Python and operator dispatch. The systems take turns on the same SST-2 rows, and their CPU time is compared.
Operators are counted as torch dispatches them.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from tempfile import TemporaryDirectory

import torch
import transformers
import workloads
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import BatchFn, Setting

from gluetune.data.sources import open_dataset
from gluetune.tasks.task import Example

MODEL, WIDTH, BATCH_SIZE, WARM_UP = "FacebookAI/roberta-base", 24, 4, 10


class Operators(TorchDispatchMode):
    """Counts the operators that are dispatched inside it, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def save_thin_model(folder: str, heads: int) -> None:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": heads}
    config = transformers.AutoConfig.from_pretrained(MODEL, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def median_seconds(systems: Mapping[str, BatchFn], batches: Sequence[Sequence[Example]]) -> dict[str, float]:
    """Return each system's median CPU time for a step, after the warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    for rows in batches:
        for name, run_batch in systems.items():
            started = time.process_time()
            run_batch(rows)
            seconds[name].append(time.process_time() - started)
    return {name: median(times[WARM_UP:]) for name, times in seconds.items()}


def count_operators(run_batch: BatchFn, rows: Sequence[Example]) -> Counter[str]:
    run_batch(rows)  # The first step also creates the optimiser's state.
    with Operators() as operators:
        run_batch(rows)
    return operators.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--compile", action="store_true", help="also time gluetune with --compile")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dataset, rng = open_dataset("glue/sst2"), random.Random(0)
    examples = dataset.split("train").examples
    batches = [rng.sample(examples, BATCH_SIZE) for _ in range(WARM_UP + options.steps)]
    print("| Method | Stock, ms | gluetune | × stock | With `--compile` | Operators: stock in fp32 ", end="")
    print("| gluetune in fp32 | in bf16 | of which casts |\n|---" + "|--:" * 8 + "|")
    with TemporaryDirectory() as folder:
        save_thin_model(folder, options.heads)
        for method in ("lora", "full"):
            setting = Setting(folder, dataset.task, method, BATCH_SIZE, "cpu")
            stock = workloads.stock_training(setting)
            fp32, bf16 = (workloads.gluetune_training(setting, precision=each) for each in ("fp32", "bf16"))
            systems = {"stock": stock, "gluetune": fp32}
            if options.compile:
                systems["compiled"] = workloads.gluetune_training(setting, precision="fp32", compile=True)
            seconds = median_seconds(systems, batches)
            compiled = f"{seconds['stock'] / seconds['compiled']:.2f}" if options.compile else ""
            counts = [count_operators(system, batches[0]) for system in (stock, fp32, bf16)]
            totals = " | ".join(f"{count.total():,}" for count in counts)
            print(
                f"| `{method}` | {1000 * seconds['stock']:.1f} | {1000 * seconds['gluetune']:.1f} "
                f"| {seconds['stock'] / seconds['gluetune']:.2f} | {compiled} | {totals} "
                f"| {counts[-1]['_to_copy']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
