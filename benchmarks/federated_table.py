"""Score each federated method on SST-2 with non-IID clients, with and without DP-SGD.

    python benchmarks/federated_table.py

Batch sizes, learning rates, clipping and local steps are the defaults. The private runs are charged to a
temporary privacy ledger.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import gluetune

METHODS = ["lora", "ffa-lora", "rolora", "la-lora", "fedtt", "fedtt-plus"]
EPSILON = 3


def measure(method: str, epsilon: float | None, options: argparse.Namespace, out: Path) -> gluetune.Run:
    return gluetune.train(
        "glue/sst2",
        model=options.model,
        method=method,
        epsilon=epsilon,
        epochs=options.epochs,
        precision=options.precision,
        simulate_clients=options.clients,
        options={"federation.split": "dirichlet"},
        out=out,
        overwrite=True,
    )


def cells(run: gluetune.Run) -> str:
    return "{:.1f} ({:.1f} to {:.1f}) | {:.2f}".format(
        run.score, *run.interval, run.federation.bytes_sent / 1e6
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--clients", type=int, default=3)
    parser.add_argument("--epochs", type=float, default=0.5)
    parser.add_argument("--precision", default="fp32", help="bf16 is slower on so small a model")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    print(f"| Method | Trainable parameters | Without privacy | MB sent | At ε = {EPSILON} | MB sent |")
    print("|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        os.environ["GLUETUNE_HOME"] = folder
        for method in options.methods:
            plain, private = (
                measure(method, epsilon, options, Path(folder, "run")) for epsilon in (None, EPSILON)
            )
            print(f"| `{method}` | {plain.cost.trained_values:,} | {cells(plain)} | {cells(private)} |")
    print(f"\n{plain.federation.rounds} rounds without privacy, and {private.federation.rounds} with it.")
    for client in private.federation.clients:
        print(f"{client.name}: {client.rows:,} rows, ε = {client.epsilon:.2f}")
    print(f"{time.process_time():.0f} s of processor time")


if __name__ == "__main__":
    main()
