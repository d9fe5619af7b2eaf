"""The peak memory of 10 and of 1,000 simulated clients: python benchmarks/client_memory.py

Every client trains and uploads in the one round. Each run has its own process.
"""

import json
from tempfile import TemporaryDirectory

from startup import MODEL, timed

FLAGS = ["--model", MODEL, "--method", "lora", "--rounds", 1, "--local-steps", 1, "--batch-size", 2, "--json"]


def peak_memory_mb(clients: int) -> float:
    with TemporaryDirectory() as folder:
        _, output = timed("train", "glue/sst2", *FLAGS, "--simulate-clients", clients, "--out", folder)
    return json.loads(output)["cost"]["peak_memory_mb"]


if __name__ == "__main__":
    few, many = map(peak_memory_mb, (10, 1000))
    print(f"10 clients: {few:.0f} MB. 1,000 clients: {many:.0f} MB, {many / few:.2f} times as much.")
