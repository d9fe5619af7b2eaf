"""Time MeZO's step from outside, as the difference between a run of 23 steps and a run of 3.

    python benchmarks/forward_whole_runs.py

It does so with `--lr` and without. A run without it first measures its learning rate, on more perturbations
the longer the run is, so that difference holds more than the steps. The baseline is MeZO's published step.
"""

import argparse
import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from forward_speed import LR, published_step
from startup import command, timed
from workloads import Setting

from gluetune.data.sources import open_dataset

TASK, BATCH_SIZE = "glue/sst2", 16
FEW_STEPS, MORE_STEPS, PUBLISHED_STEPS = 3, 23, 8


def published_seconds(model: str) -> np.ndarray:
    """Return the wall-clock and CPU seconds of one published step."""
    dataset = open_dataset(TASK)
    step = published_step(Setting(model, dataset.task, "", BATCH_SIZE, "cpu"))
    draw = partial(random.Random(0).sample, dataset.split("train").examples, BATCH_SIZE)
    _, *times = (timed(partial(step, draw())) for _ in range(1 + PUBLISHED_STEPS))
    return np.mean(times, axis=0)


def run_seconds(model: str, steps: int, *flags: object) -> np.ndarray:
    """Return the wall-clock and CPU seconds of a whole run. It scores no rows, which would only add noise."""
    settings = ["--model", model, "--method", "mezo", "--batch-size", BATCH_SIZE, "--device", "cpu", *flags]
    with TemporaryDirectory() as folder:
        run = partial(command, "train", TASK, *settings, "--validation", 0, "--out", Path(folder, "run"))
        return np.array(timed(partial(run, "--steps", steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="of RoBERTa's family")
    model = parser.parse_args().model
    published = published_seconds(model)
    print("| One step | Seconds | × the published step | CPU seconds | × the published step |")
    print("|---|--:|--:|--:|--:|")
    print(f"| MeZO as published | {published[0]:.2f} | 1 | {published[1]:.2f} | 1 |", flush=True)
    for name, flags in {"With `--lr`": ["--lr", LR], "Without": []}.items():
        few, more = (run_seconds(model, steps, *flags) for steps in (FEW_STEPS, MORE_STEPS))
        per_step = (more - few) / (MORE_STEPS - FEW_STEPS)
        cells = (
            f"{ours:.2f} | {theirs / ours:.2f}" for ours, theirs in zip(per_step, published, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
