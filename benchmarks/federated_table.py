"""Each federated method on SST-2 with skewed clients, with and without privacy.

    python benchmarks/federated_table.py

The runs are short, so those without privacy take eight times their method's default rate. The private ones
take the default, which allows for their length. They are charged to a ledger that is thrown away.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.methods import catalog, plan

METHODS = ["lora", "ffa-lora", "rolora", "la-lora", "fedtt", "fedtt-plus"]
FEDERATION = {
    "simulate_clients": 3,
    "rounds": 6,
    "local_steps": 8,
    "options": {"federation.split": "dirichlet"},
}
PRIVATE = {"epsilon": 3, "batch_size": 64}


def short_run_rate(method: str, model: str) -> float:
    specs = plan.completed(catalog.parse(method))
    return 8 * plan.default_rate(specs, Pretrained.find(model).width, text_to_text=False)


def accuracy(run: gluetune.Run) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(run.score, *run.interval)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    print("| Method | Without privacy | At ε = 3 | Trained values | MB sent |\n|---|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        os.environ["GLUETUNE_HOME"] = folder
        for method in options.methods:
            shared = FEDERATION | {"model": options.model, "method": method, "out": Path(folder, "run")}
            plain, private = (
                gluetune.train("glue/sst2", overwrite=True, **shared, **own)
                for own in ({"lr": short_run_rate(method, options.model), "batch_size": 16}, PRIVATE)
            )
            print(
                f"| `{method}` | {accuracy(plain)} | {accuracy(private)} | {plain.cost.trained_values:,} "
                f"| {plain.federation.bytes_sent / 1e6:.2f} |",
                flush=True,
            )
    for client in private.federation.clients:
        print(f"{client.name}: {client.rows:,} rows, ε = {client.epsilon:.2f}")


if __name__ == "__main__":
    main()
