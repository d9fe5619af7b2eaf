"""The parameter-efficient and transfer methods beside full and lora, on a model that never saw the task.

    python benchmarks/transfer.py [METHOD...] [--held-out] [--lr X]

Each is scored before its first step and after its last. `--held-out` scores on training sentences that are
held out, which is how to choose a rate. Times are the process's CPU seconds, loading and scoring included.
"""

import argparse
import logging
import os
import tempfile
import time

import gluetune

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TASK, ROWS = "glue/sst2", 1000
SOURCES = ["glue/mnli", "glue/qqp"]
STAGES = {"source_steps": 80}
# A prompt of 100 vectors would be eight times as long as a row.
PROMPT = {"length": 10}
#: Each method's sources and options.
METHODS = {
    "full": (None, {}),
    "lora": (None, {}),
    "adapter": (None, {}),
    "bitfit": (None, {}),
    "adamix": (None, {}),
    "prompt-tuning": (None, PROMPT),
    "spot": (SOURCES[:1], PROMPT | STAGES),
    "attempt": (SOURCES, PROMPT | STAGES),
    "mpt": (SOURCES, PROMPT | STAGES),
    "pemt": (SOURCES, STAGES),
    "mixda": (None, STAGES),
}


def row(method: str, scratch: str, *, held_out: bool, lr: float | None) -> str:
    sources, options = METHODS[method]

    def train(**given):
        began = time.process_time()
        run = gluetune.train(
            TASK,
            model=MODEL,
            method=method,
            source=sources,
            options={method: options},
            limit=ROWS,
            out=os.path.join(scratch, "run"),
            overwrite=True,
            **{"validation": 0.06 if held_out else None} | given,
        )
        return run, time.process_time() - began

    before, stage_seconds = (None, 0.0) if held_out else train(steps=0)
    run, seconds = train(lr=lr)
    low, high = run.interval
    cells = [
        f"`{method}`",
        f"{run.score:.1f} ({low:.1f} to {high:.1f})",
        f"{before.score:.1f}" if before else "",
        f"{run.majority:.1f}",
        f"{run.cost.trained_values:,}",
        f"{seconds:.0f}",
        f"{stage_seconds:.0f}" if run.protocol.sources else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS), metavar="METHOD")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--lr", type=float, nargs="*", default=[None])
    arguments = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    print(
        "| Method | Accuracy | At step 0 | Majority | Trained values | Seconds | Sources and step 0, seconds |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("GLUETUNE_HOME", scratch)  # An empty cache, so that the sources are timed.
        for method in arguments.methods:
            for lr in arguments.lr:
                print(row(method, scratch, held_out=arguments.held_out, lr=lr), lr or "", flush=True)


if __name__ == "__main__":
    main()
