"""Score and time every leaderboard technique against `full`, on a sample of SST-2.

    python benchmarks/techniques.py [NAME...]

Times are CPU seconds, and include loading, any earlier stage and scoring. `--held-out` scores on held-out
training sentences, for tuning a setting.
"""

import argparse
import logging
import os
import time
from pathlib import Path
from typing import Any

import gluetune

TASK, MODEL = "glue/sst2", "sentence-transformers/all-MiniLM-L6-v2"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SINGLE_TASK = ["r3f", "metal", "asa", "subregweigh", "floater", "realformer", "dualcl"]
_HEADS = ["heinsen-vectors", "heinsen-matrices"]
_QUANTISED = ["int8-vectorwise", "q8bert", "psq", "q-bert"]
_CUT = ["layer-cut", "layer-cut+tinybert"]
ARMS: dict[str, dict[str, Any]] = {
    **{name: {"method": name} for name in ["full", *_SINGLE_TASK, *_HEADS, *_QUANTISED]},
    **{name: {"method": name, "tasks": ["glue/cola"]} for name in ("mt-dnn", "mt-dnn+smart", "muppet")},
    "mt-dnn+distill": {"method": "mt-dnn+distill", "tasks": ["glue/cola"], "teacher": "ensemble"},
    "distill": {"method": "distill", "teacher": TEACHER},
    "tinybert": {"method": "tinybert", "teacher": TEACHER},
    **{name: {"method": name, "teacher": TEACHER, "model": None} for name in _CUT},
    **{f"{name}, BERT-tiny": {"method": name, "model": BERT_TINY} for name in ("full", "dualcl")},
}
MEMBERS = ["full", "metal", "realformer"]


def run_arm(name: str, options: argparse.Namespace) -> gluetune.Run:
    out = options.out / name
    if name == "ensemble":
        return gluetune.ensemble([options.out / member for member in MEMBERS], out=out, overwrite=True)
    given = {"model": MODEL, "limit": options.limit, "epochs": options.epochs, "lr": options.lr} | ARMS[name]
    if given.get("teacher") == "ensemble":
        given["teacher"] = options.out / "ensemble"
    if name == "q-bert":
        given["source"] = options.out / "full"
    if name == "subregweigh":
        given["options"] = {"subregweigh.source_epochs": options.epochs}
    tasks = [TASK, *given.pop("tasks", [])]
    return gluetune.train(*tasks, validation=options.held_out, out=out, overwrite=True, **given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    order = sorted([*ARMS, "ensemble"], key=lambda name: name == "mt-dnn+distill")
    parser.add_argument("arms", nargs="*", default=order, metavar="NAME")
    parser.add_argument("--limit", type=int, default=2000)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float)
    parser.add_argument(
        "--held-out", type=float, help="score this fraction of the training sentences instead"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/techniques"))
    options = parser.parse_args()
    os.environ["GLUETUNE_HOME"] = str(options.out / ".home")  # So that nothing comes from an earlier cache.
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    print("| Method | Accuracy | Seconds | Trainable parameters |\n|---|--:|--:|--:|")
    for name in options.arms:
        started = time.process_time()
        run = run_arm(name, options)
        low, high = run.interval
        cost = f"{time.process_time() - started:.0f} | {run.cost.trained_values / 1e6:.2f}M"
        print(f"| `{name}` | {run.score:.1f} ({low:.1f} to {high:.1f}) | {cost} |", flush=True)


if __name__ == "__main__":
    main()
