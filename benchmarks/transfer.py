"""Score the parameter-efficient and transfer methods against `full`, on a model that never saw the task.

    python benchmarks/transfer.py [METHOD...] [--model ID] [--rows N] [--held-out] [--lr X...]

Every method has its default settings. `--held-out` scores on held-out training rows, for tuning a learning
rate. Times are CPU seconds. A source stage is charged to the first method that needs it, and to none if it
is already cached in GLUETUNE_HOME.
"""

import argparse
import logging
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import gluetune
from gluetune.runs.folder import RunFolder

TASK, HELD_OUT = "glue/sst2", 0.015
TASKS, SOURCE_ROWS = ["glue/mnli", "glue/qqp"], 1000
#: With no source, mixda reads the target task's text.
SOURCES = {"spot": TASKS[:1], "attempt": TASKS, "mpt": TASKS, "pemt": TASKS, "mixda": []}
METHODS = ["full", "lora", "adapter", "bitfit", "adamix", "prompt-tuning", *SOURCES]
COLUMNS = [
    "Method",
    "Learning rate",
    "Accuracy",
    "95% interval",
    "At step 0",
    "Trainable parameters",
    "Seconds",
    "Stages",
]


def timed(**options) -> tuple[gluetune.Run, float]:
    started = time.process_time()
    run = gluetune.train(TASK, overwrite=True, **options)
    return run, time.process_time() - started


def rows(method: str, rates: list[float | None], **options):
    """Train `method` at each learning rate, and yield the cells of a table row for each."""
    if method in SOURCES:
        options |= {"source": SOURCES[method], "options": {f"{method}.source_limit": SOURCE_ROWS}}
    train = partial(timed, method=method, **options)
    # One step at learning rate 0, because --steps 0 would cap the stages too.
    untrained = partial(train, epochs=1e-6, lr=0)
    before, with_stages = untrained()
    stages = f"{with_stages - untrained()[1]:.0f}" if method in SOURCES else ""
    for rate in rates:
        run, seconds = train(lr=rate)
        yield [
            f"`{method}`",
            f"{RunFolder(run.path).read().recipe['lr']:g}",
            f"{run.score:.1f}",
            "{:.1f} to {:.1f}".format(*run.interval),
            f"{before.score:.1f}",
            f"{run.cost.trained_values:,}",
            f"{seconds:.0f}",
            stages,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS, metavar="METHOD")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rows", type=int, default=3000, help="of the task")
    parser.add_argument("--held-out", action="store_const", const=HELD_OUT)
    parser.add_argument("--lr", type=float, nargs="+", default=[None])
    given = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    print("|", " | ".join(COLUMNS), "|\n|---" + "|--:" * (len(COLUMNS) - 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("GLUETUNE_HOME", scratch)
        options = {"model": given.model, "limit": given.rows, "validation": given.held_out}
        for method in given.methods:
            for cells in rows(method, given.lr, out=Path(scratch, "run"), **options):
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
