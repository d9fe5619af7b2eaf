"""Measure the peak memory of prediction on long documents.

    python benchmarks/predict_memory.py [--model ID]
    python benchmarks/predict_memory.py RUN... [--rows N]

The first form trains a model for two steps, and runs `gluetune predict` on files of four sizes. The second
takes existing runs, and gives each a file of long rows and then one text of 50 MB. Every tenth word of those
is a random number, so that the vocabulary keeps growing. Each prediction has a separate process.
"""

import argparse
import random
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import gluetune
from gluetune.data.sources import open_dataset

#: Rows, and words per row. A word here is about five characters.
SIZES = [(1_200, 2_000), (12_000, 2_000), (1, 1_000_000), (10, 1_000_000)]
WORDS = "the my a was late fee van lost card twice login fails parcel refund never again broken please"

PREDICT_FILE = (
    "import sys, gluetune; gluetune.predict(sys.argv[1], sys.argv[2], text='text', out=sys.argv[3])"
)
PREDICT_TEXT = "import sys, gluetune; gluetune.load(sys.argv[1]).predict([open(sys.argv[2]).read()])"
# A child's peak memory starts at its parent's, so this small interpreter stands between us and the command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_maxrss / 1024:,.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} s", end="")
"""


def measure(*arguments: object) -> str:
    """Run Python with `arguments`, and return its peak memory and CPU time as a table cell."""
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout or "failed"


def write_table(path: Path, texts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write("text\n")
        file.writelines(f"{text}\n" for text in texts)


def measure_sizes(model: str, folder: Path) -> None:
    """Train `model` briefly, and print the cost of predicting a file of each of `SIZES`."""
    table, run = folder / "documents.csv", folder / "run"
    options = {"method": "tfidf"} if model == "tfidf" else {"model": model, "steps": 2}
    gluetune.train("example/tickets", out=run, **options)
    for rows, words in SIZES:
        rng = random.Random(0)
        write_table(table, (" ".join(rng.choices(WORDS.split(), k=words)) for _ in range(rows)))
        cost = measure("-m", "gluetune", "predict", run, table, "--out", folder / "out.csv", "--overwrite")
        print(f"{rows:,} rows of {words:,} words ({table.stat().st_size / 1e6:.0f} MB): {cost}", flush=True)


def measure_runs(runs: list[Path], rows: int, folder: Path) -> None:
    """Print each run's cost of predicting `rows` rows of 2,000 words, and one text of 50 MB."""
    tickets = open_dataset("example/tickets").split("train").examples
    words = [word for row in tickets for word in row.fields["text"].split() if word.isalpha()]
    rng, table, text = random.Random(0), folder / "rows.csv", folder / "text.txt"

    def document() -> str:
        return " ".join(f"{' '.join(rng.choices(words, k=9))} {rng.getrandbits(24)}" for _ in range(200))

    write_table(table, (document() for _ in range(rows)))
    with text.open("w") as file:
        while file.tell() < 50_000_000:
            file.write(f"{document()} ")
    print(f"| Run | {rows:,} rows | One text of 50 MB |\n|---|--:|--:|")
    for number, run in enumerate(runs):
        table_cost = measure("-c", PREDICT_FILE, run, table, folder / f"answers-{number}.csv")
        print(f"| {run.name} | {table_cost} | {measure('-c', PREDICT_TEXT, run, text)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or tfidf, or cnn")
    parser.add_argument("--rows", type=int, default=12_000, help="for each RUN")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        if options.runs:
            measure_runs(options.runs, options.rows, Path(folder))
        else:
            measure_sizes(options.model, Path(folder))


if __name__ == "__main__":
    main()
