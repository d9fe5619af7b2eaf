"""Time `gluetune --help`, and a run of one step on 40,000 and on 400,000 rows.

python benchmarks/startup.py
"""

import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

GLUETUNE = [sys.executable, "-m", "gluetune"]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "a plain made up row has about forty tokens in two fields like an inference pair".split()  # noqa: SIM905


def write_pairs(path: Path, rows: int) -> None:
    draw = random.Random(rows)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "text_pair", "label"])
        for _ in range(rows):
            writer.writerow([*(" ".join(draw.choices(WORDS, k=k)) for k in (25, 12)), draw.choice("abc")])


def timed(*arguments: object) -> tuple[float, str]:
    """Run a gluetune command, and return its wall time and standard output."""
    started = time.perf_counter()
    done = subprocess.run([*GLUETUNE, *map(str, arguments)], capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def main() -> None:
    print(f"--help: {sorted(timed('--help')[0] for _ in range(5))[2]:.2f} s")
    for rows in (40_000, 400_000):
        with TemporaryDirectory() as name:
            folder = Path(name)
            write_pairs(folder / "train.csv", rows)
            write_pairs(folder / "validation.csv", 20)
            flags = ["--model", MODEL, "--method", "lora", "--steps", 1, "--out", folder / "run", "--json"]
            seconds, output = timed("train", folder, *flags)
        memory = json.loads(output)["cost"]["peak_memory_mb"]
        print(f"{rows:,} rows: a run of one step takes {seconds:.1f} s and {memory:.0f} MB")


if __name__ == "__main__":
    main()
