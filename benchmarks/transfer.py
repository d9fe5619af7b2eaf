"""The parameter-efficient and transfer methods beside full and lora, on a model that never saw the task.

    python benchmarks/transfer.py [METHOD...] [--model ID] [--held-out] [--lr X...]

Every method has its default settings. `--held-out` scores on training rows that are held out, which is how to
choose a rate. Times are the process's CPU seconds. A stage counts for the first method that needs it, and not
at all if GLUETUNE_HOME names a cache that has it.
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

TASK, ROWS, HELD_OUT = "glue/sst2", 1000, 0.015
SOURCES = ["glue/mnli", "glue/qqp"]
#: Each method's sources. With none, mixda reads the task's own text.
METHODS = dict.fromkeys(["full", "lora", "adapter", "bitfit", "adamix", "prompt-tuning"]) | {
    "spot": SOURCES[:1],
    "attempt": SOURCES,
    "mpt": SOURCES,
    "pemt": SOURCES,
    "mixda": None,
}
COLUMNS = ["Method", "Rate", "Accuracy", "95% interval", "At step 0", "Trained values", "Seconds", "Stages"]


def timed(**options) -> tuple[gluetune.Run, float]:
    began = time.process_time()
    run = gluetune.train(TASK, limit=ROWS, overwrite=True, **options)
    return run, time.process_time() - began


def rows(method: str, rates: list[float | None], **options):
    train = partial(timed, method=method, source=METHODS[method], **options)
    # One step at rate 0, because --steps 0 would cap the stages too.
    untrained = partial(train, epochs=1 / ROWS, lr=0)
    before, with_stages = untrained()
    stages = f"{with_stages - untrained()[1]:.0f}" if before.protocol.sources else ""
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
    parser.add_argument("methods", nargs="*", default=list(METHODS), metavar="METHOD")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--held-out", action="store_const", const=HELD_OUT)
    parser.add_argument("--lr", type=float, nargs="+", default=[None])
    given = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    print("|", " | ".join(COLUMNS), "|\n|---" + "|--:" * (len(COLUMNS) - 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("GLUETUNE_HOME", scratch)
        options = {"model": given.model, "validation": given.held_out, "out": Path(scratch, "run")}
        for method in given.methods:
            for cells in rows(method, given.lr, **options):
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
