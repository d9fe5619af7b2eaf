"""Compare the score and the time of `quick` with those of transformers and peft, as whole processes.

    python benchmarks/quick.py [TASK...] [--stock-steps 12]

The stock recipe is in quick_stock.py. Each system starts, trains on the same rows and scores the validation
split, and is timed from outside. `quick` runs on the stock recipe's model, except on pairs, and then on the
model that it chooses by itself. Each result is saved in `--out`, so a second call skips the finished ones.

The stock recipe takes over an hour of CPU time for each seed. With `--stock-steps`, it takes only that many
steps and scores that many batches, and its time is extrapolated. It then has no score.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from gluetune.data import sampling
from gluetune.data.sources import open_dataset

TASKS = ["glue/sst2", str(Path(os.environ.get("GLUETUNE_DATA", ""), "own", "intents")), "glue/mrpc"]
Result = dict[str, Any]


def timed(arguments: Sequence[object]) -> tuple[Result, Result]:
    """Run Python, and return its wall-clock and CPU seconds, and the JSON that it printed."""
    before, started = os.times(), time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    wall, after = time.perf_counter() - started, os.times()
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {"wall": wall, "cpu": cpu}, json.loads(done.stdout)


def quick(name: str, seed: int, model: str | None, options: argparse.Namespace) -> Result:
    with TemporaryDirectory() as folder:
        flags = ["--limit", options.rows, "--seed", seed, "--out", Path(folder, "run"), "--json"]
        flags += ["--model", model] if model else []
        seconds, _ = timed(["-m", "gluetune", "train", name, "--method", "quick", *flags])
        record = json.loads(Path(folder, "run", "run.json").read_text())
    recipe, result = record["recipe"], record["result"]
    return seconds | {"score": result["score"], "model": recipe["model"], "precision": recipe["precision"]}


def stock(name: str, seed: int, options: argparse.Namespace) -> Result:
    """Run the stock recipe on rows from a JSON file, so that its process imports nothing of gluetune's."""
    from gluetune.analysis.scoring import headline

    dataset = open_dataset(name)
    task, scored = dataset.task, dataset.split("validation")
    splits = {"train": sampling.limit(dataset.split("train"), options.rows, 0), "validation": scored}
    job = {"model": options.model, "seed": seed, "classes": len(task.classes), "most": options.stock_steps}
    for key, split in splits.items():
        job[key] = [
            [[row.fields[field].strip() for field in task.fields], task.classes.index(row.label)]
            for row in split.examples
        ]
    with TemporaryDirectory() as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        seconds, printed = timed([Path(__file__).with_name("quick_stock.py"), file])
    answers = [task.classes[index] for index in printed["answers"]]
    score = None if options.stock_steps else headline(task, [(scored, answers)], None)
    total = {clock: seconds[clock] + printed["skipped"][clock] for clock in seconds}
    return total | {"score": score, "model": options.model, "precision": "fp32"}


def by_seed(key: str, measure: Callable[[int], Result], seeds: Sequence[int], out: Path) -> list[Result]:
    """Return each seed's result, and measure those that are not yet in `out`."""
    files = {seed: out / f"{key}-seed{seed}.json" for seed in seeds}
    for seed, file in files.items():
        if not file.exists():
            file.write_text(json.dumps(measure(seed)))
    return [json.loads(file.read_text()) for file in files.values()]


def print_row(name: str, system: str, results: Sequence[Result], baseline: Sequence[Result]) -> None:
    first = results[0]
    cells = [Path(name).name, system, Path(first["model"]).name, first["precision"]]
    cells.append("" if first["score"] is None else f"{fmean(each['score'] for each in results):.1f}")
    for clock in ("wall", "cpu"):
        ours, theirs = (fmean(each[clock] for each in side) for side in (results, baseline))
        cells += [f"{ours:,.0f}", f"{theirs / ours:.1f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--stock-steps", type=int, metavar="N", help="time N of stock's steps and extrapolate"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/quick"))
    options = parser.parse_args()
    if (steps := options.stock_steps) is not None and steps < 2:
        parser.error("--stock-steps must be at least 2, since the first step is a warm-up")
    options.out.mkdir(parents=True, exist_ok=True)
    if steps:
        print(f"Stock's times are extrapolated from {steps} steps and {steps} scored batches of one seed.\n")
    print("| Task | System | Model | Precision | Score | Seconds | Speed-up | CPU seconds | Speed-up |")
    print("|---" * 4 + "|--:" * 5 + "|")
    for name in options.tasks:
        key, model = f"{Path(name).name}-{options.rows}", Path(options.model).name
        seeds = options.seeds[:1] if steps else options.seeds
        run_stock = partial(stock, name, options=options)
        baseline = by_seed(f"{key}-stock-{model}-{steps or 'all'}", run_stock, seeds, options.out)
        print_row(name, "Stock, extrapolated" if steps else "Stock", baseline, baseline)
        paired = len(open_dataset(name).task.fields) == 2
        for given in [None] if paired else [options.model, None]:
            run_quick = partial(quick, name, model=given, options=options)
            results = by_seed(
                f"{key}-quick-{model if given else 'own'}", run_quick, options.seeds, options.out
            )
            print_row(name, "`quick`", results, baseline)


if __name__ == "__main__":
    main()
