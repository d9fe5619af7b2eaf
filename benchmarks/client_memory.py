"""Measure the peak memory of a federated run with 10 and with 1,000 simulated clients.

    python benchmarks/client_memory.py

Every client trains and uploads in a single round. Each run has a separate process.
"""

import argparse
import json
from tempfile import TemporaryDirectory

from startup import MODEL, timed

FLAGS = ["--method", "lora", "--rounds", 1, "--local-steps", 1, "--batch-size", 2, "--json"]


def peak_memory_mb(model: str, clients: int) -> float:
    with TemporaryDirectory() as folder:
        flags = ["--model", model, "--simulate-clients", clients, "--out", folder]
        _, output = timed("train", "glue/sst2", *FLAGS, *flags)
    return json.loads(output)["cost"]["peak_memory_mb"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    few, many = (peak_memory_mb(model, clients) for clients in (10, 1000))
    print(f"10 clients: {few:.0f} MB. 1,000 clients: {many:.0f} MB, {many / few:.2f} times as much.")
