"""Time `gluetune compare` on 20 synthetic runs of MNLI's size.

    python benchmarks/compare_speed.py

Each figure is the median of three whole commands. The script fails if the command imports torch.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gluetune.data.dataset import Split
from gluetune.pipeline.results import describe_rows, record_scores, store
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Example, Prediction

MNLI = BENCHMARKS["glue/mnli"]
CLASSES = MNLI.task.classes
RUNS = 20
COMMAND = """
import sys
from gluetune.cli import run
status = run(sys.argv[1:])
sys.exit("torch was imported" if "torch" in sys.modules else status)
"""


def synthetic_split(name: str, rng: np.random.Generator) -> Split:
    labels = rng.integers(len(CLASSES), size=MNLI.sizes[name])
    return Split(
        name, [Example(str(row), {}, CLASSES[label]) for row, label in enumerate(labels)], len(labels)
    )


def synthetic_predictions(split: Split, rng: np.random.Generator) -> list[Prediction]:
    gold = np.array([[example.label == name for name in CLASSES] for example in split.examples])
    odds = np.exp(2 * gold + rng.standard_normal(gold.shape))
    rows = [dict(zip(CLASSES, row, strict=True)) for row in (odds / odds.sum(axis=1)[:, None]).tolist()]
    return [Prediction(max(row, key=row.__getitem__), max(row.values()), row) for row in rows]


def write_runs(folder: Path) -> list[RunFolder]:
    rng = np.random.default_rng(0)
    splits = [synthetic_split(name, rng) for name in MNLI.scored]
    runs = [RunFolder(folder / str(number)) for number in range(RUNS)]
    for run in runs:
        answered = [(split, synthetic_predictions(split, rng)) for split in splits]
        record = Record(command="score", status="running", task=MNLI.task, data=describe_rows(splits))
        record_scores(record, answered, metric=None)
        store(run, record, answered, overwrite=False)
    return runs


def processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def timed(folder: Path) -> tuple[float, float, int]:
    """Compare the runs in `folder`, and return the wall time, the CPU time and the number of pairs."""
    started, used = time.perf_counter(), processor_seconds()
    command = [sys.executable, "-c", COMMAND, "compare", str(folder), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - started, processor_seconds() - used, len(json.loads(output)["pairs"])


def time_runs(folder: Path, runs: list[RunFolder]) -> None:
    for arms in (4, RUNS):
        for number, run in enumerate(runs):
            run.write(run.read().model_copy(update={"arm": f"arm {number % arms}"}))
        seconds, used, pairs = sorted(timed(folder) for _ in range(3))[1]
        print(f"{RUNS} runs in {arms} arms, {pairs} pairs: {seconds:.1f} s ({used:.1f} s of processor time)")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        time_runs(Path(name), write_runs(Path(name)))
