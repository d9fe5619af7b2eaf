"""Measure the peak memory of zeroth-order training against inference and backpropagation, in fp32.

    python benchmarks/forward_memory.py

Each command has a separate process, from loading the model to saving the run. `evaluate` scores the
untrained model through the same prompt.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

METHODS = ["mezo", "lozo", "lozo-m", "agzo", "fzoo", "hizoo", "conmezo", "lora+prompted", "full+prompted"]
#: Peak memory follows the size of a batch, so a few dozen scored rows are enough.
SCORED_FRACTION, SCORED_ROWS = 0.004, 32


def run(out: Path, *arguments: object) -> tuple[dict[str, float], str]:
    """Run a gluetune command, and return its recorded cost and the memory estimate that it printed."""
    command = [sys.executable, "-m", "gluetune", *map(str, arguments), "--precision", "fp32", "--out", out]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    estimate = re.search(r"Expected peak memory: about (\S+) GB", stderr)
    return json.loads((out / "run.json").read_text())["cost"], estimate[1] if estimate else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="glue/sst2")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--batch-size", default=16)
    options = parser.parse_args()
    train = ["train", options.task, "--model", options.model, "--validation", SCORED_FRACTION]
    batch = ["--batch-size", options.batch_size]
    with TemporaryDirectory() as name:
        untrained = Path(name, "untrained")
        run(untrained, *train, "--method", "zero-shot")
        cost, _ = run(
            Path(name, "scored"), "evaluate", untrained, options.task, "--limit", SCORED_ROWS, *batch
        )
        inference_peak = cost["peak_memory_mb"]
        print(
            "| Command | Estimated GB | Peak MB | × `evaluate` | Trainable parameters, MB |\n|---"
            + "|--:" * 4
            + "|"
        )
        print(f"| `evaluate` | | {inference_peak:,.0f} | 1 | |")
        for method in options.methods:
            steps = ["--method", method, "--steps", 2, "--lr", 1e-7, "--overwrite"]
            cost, estimate = run(Path(name, "trained"), *train, *batch, *steps)
            peak, trained = cost["peak_memory_mb"], cost["trained_values"] * 4 / 2**20
            print(
                f"| `{method}` | {estimate} | {peak:,.0f} | {peak / inference_peak:.2f} | {trained:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
