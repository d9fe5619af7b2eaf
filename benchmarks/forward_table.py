"""Measure what the zeroth-order methods learn at their default learning rates.

    python benchmarks/forward_table.py

Each method trains in a separate process, so that its peak memory can be measured. The loss is the
cross-entropy of the saved predictions, and its interval is for the paired change from the first method's.
A prompt may simply favour one label word, so the debiased loss adds the best constant to the log-odds.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

import gluetune

OPTIMIZERS = ["mezo", "lozo", "lozo-m", "hizoo", "conmezo", "agzo", "fzoo"]
FZOO_PASSES = 9


def steps_of(method: str, steps: int) -> int:
    """Return a method's step count, which for fzoo matches mezo's number of forward passes."""
    return round(steps * 2 / FZOO_PASSES) if method.startswith("fzoo") else steps


def train(method: str, options: argparse.Namespace) -> Path:
    given: dict[str, Any] = {"model": options.model, "precision": "fp32"}
    if method not in ("zero-shot", "icl"):
        given |= {"steps": steps_of(method, options.steps), "batch_size": 16}
    out, started = options.out / method, time.process_time()
    gluetune.train(options.task, method=method, out=out, resume=True, **given)
    if not (timing := out.with_name(f"{method}.seconds")).exists():
        timing.write_text(f"{time.process_time() - started:.0f}")
    return out


def losses(run: Path) -> tuple[np.ndarray, float]:
    """Return each row's loss, and the mean loss after the best constant shift of the log-odds."""
    (file,) = (run / "predictions").glob("*.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    right = np.array([row["probabilities"][row["label"]] for row in rows])
    side = np.array([1 if row["label"] == rows[0]["label"] else -1 for row in rows])
    debiased = minimize_scalar(lambda shift: np.log1p((1 / right - 1) * np.exp(side * shift)).mean())
    return -np.log(right), debiased.fun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="glue/sst2", help="of two classes")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--methods", nargs="+", default=["zero-shot", *OPTIMIZERS, "icl", "full+prompted"])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/forward-table"))
    options = parser.parse_args()
    print("| Method | Learning rate | Score | 95% interval | Loss | Change, % ", end="")
    print("| Debiased loss | CPU seconds | Peak MB |")
    print("|---" + "|--:" * 8 + "|")
    start = None
    for method in options.methods:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            run = pool.submit(train, method, options).result()
        record, (row_losses, debiased) = json.loads((run / "run.json").read_text()), losses(run)
        start = row_losses if start is None else start
        change, result = 100 * (row_losses - start) / start.mean(), record["result"]
        print(
            f"| `{method}` | {record['recipe']['lr'] or ''} | {result['score']:.1f} "
            f"| {result['interval'][0]:.1f} to {result['interval'][1]:.1f} | {row_losses.mean():.3f} "
            f"| {change.mean():+.0f} ± {1.96 * change.std(ddof=1) / len(row_losses) ** 0.5:.0f} | "
            f"{debiased:.3f} | {run.with_name(f'{method}.seconds').read_text()} | "
            f"{record['cost']['peak_memory_mb']:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
