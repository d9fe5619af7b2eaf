"""Score and time every small model on SST-2, with the default word vectors.

    python benchmarks/small_models.py [NAME...]

Times are CPU seconds. `--held-out` scores on held-out training sentences, for tuning a setting.
"""

import argparse
import logging
import time
from pathlib import Path

import gluetune
from gluetune.data.sources import open_dataset
from gluetune.methods import registry

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FEW = {"model": "cnn", "limit": 4000, "epochs": None}
MODELS = [name for name, spec in registry.BUILT_IN.items() if spec.slot == "backbone"]
ARMS = {name: {"model": name} for name in MODELS} | {
    **{f"{name}, in full": {"model": name} for name in ("cnn", "bilstm")},
    "dr-agg, reverse": {"model": "dr-agg", "options": {"dr-agg.routing": "reverse"}},
    **{method: {"method": method} for method in ("logic-rules", "lexicon", "towe")},
    "stm": {"method": "stm", "teacher": "cnn"},
    "cnn, distilled": {"model": "cnn", "teacher": TEACHER},
    "cnn, on 4,000": FEW,
    "cnn, on 4,000, distilled": FEW | {"teacher": TEACHER, "options": {"distill.copies": 3}},
}
#: These learn from the treebank, whose validation sentences are the same, with their parses.
TREES = ("tree-lstm", "mv-rnn")


def row(name: str, options: argparse.Namespace) -> str:
    """Train one of `ARMS`, time its predictions, and return its row of the table."""
    task, given = "sst/binary" if name in TREES else "glue/sst2", dict(ARMS[name])
    if given.get("teacher") in ARMS:
        given["teacher"] = options.out / given["teacher"]
    given["options"] = given.get("options", {}) | dict(pair.split("=") for pair in options.set)
    if name not in TREES and not name.endswith("in full"):
        given = {"epochs": options.epochs, "limit": options.limit} | given
    given |= {"seed": options.seed, "data_seed": options.seed}
    started = time.process_time()
    run = gluetune.train(
        task, lr=options.lr, validation=options.held_out, out=options.out / name, overwrite=True, **given
    )
    seconds = time.process_time() - started
    texts = [example.fields["sentence"] for example in open_dataset(task).split("validation").examples]
    run.predict(texts)
    started = time.process_time()
    run.predict(texts)
    rate = len(texts) / (time.process_time() - started)
    low, high = run.interval
    return f"| `{name}` | {run.score:.1f} ({low:.1f} to {high:.1f}) | {seconds:.0f} | {rate:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=list(ARMS), metavar="NAME")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--limit", type=int, default=32_000)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int, default=0, help="for the weights and for the held-out rows")
    parser.add_argument("--set", action="append", default=[], metavar="METHOD.KEY=VALUE")
    parser.add_argument(
        "--held-out", type=float, help="score this fraction of the training sentences instead"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/small-models"))
    options = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    print("| Model | Accuracy | Training, s | Predicted rows/s |\n|---|--:|--:|--:|")
    for name in options.arms:
        print(row(name, options), flush=True)


if __name__ == "__main__":
    main()
