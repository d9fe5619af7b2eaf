"""The peak memory of `gluetune predict` on long documents, as a whole process."""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gluetune

#: Rows, and words in each. A word here is about five characters.
SIZES = [(1_200, 2_000), (12_000, 2_000), (1, 1_000_000), (10, 1_000_000)]
WORDS = [
    "the",
    "my",
    "a",
    "was",
    "late",
    "fee",
    "van",
    "lost",
    "card",
    "twice",
    "login",
    "fails",
    "parcel",
    "refund",
    "never",
    "again",
    "broken",
    "please",
]


def write_documents(path: Path, rows: int, words: int) -> None:
    draws = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text"])
        writer.writerows([" ".join(draws.choices(WORDS, k=words))] for _ in range(rows))


def peak_megabytes(command: list[str]) -> float:
    """A fresh interpreter starts the command, since a child's peak begins at that of its parent."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    kilobytes = subprocess.run([sys.executable, "-c", script, *command], check=True, stdout=subprocess.PIPE)
    return int(kilobytes.stdout) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="Or tfidf, or cnn.")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        documents, run = Path(scratch, "documents.csv"), Path(scratch, "run")
        options = {"method": "tfidf"} if model == "tfidf" else {"model": model, "steps": 2}
        gluetune.train("example/tickets", out=run, **options)
        for rows, words in SIZES:
            write_documents(documents, rows, words)
            arguments = ["predict", run, documents, "--out", Path(scratch, "out.csv"), "--overwrite"]
            began = time.monotonic()
            peak = peak_megabytes([sys.executable, "-m", "gluetune", *map(os.fspath, arguments)])
            size = documents.stat().st_size / 1e6
            print(
                f"{rows:,} rows of {words:,} words ({size:.0f} MB): {peak:,.0f} MB, "
                f"{time.monotonic() - began:.0f} s"
            )


if __name__ == "__main__":
    main()
