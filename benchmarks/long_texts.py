"""Peak memory of predicting on long documents: python benchmarks/long_texts.py RUN...

Each run answers a file of 12,000 rows of 2,000 words with `predict`, and then one text of 50 MB with
`Run.predict`, each in a process of its own. The words are drawn from the example tickets, with a random
number after every tenth, so that new terms never stop coming.
"""

import argparse
import os
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gluetune.data.sources import open_dataset

ROWS = "import sys, gluetune; gluetune.predict(sys.argv[1], sys.argv[2], text='text', out=sys.argv[3])"
CELL = "import sys, gluetune; gluetune.load(sys.argv[1]).predict([open(sys.argv[2]).read()])"


def write_inputs(folder: Path, rows: int) -> None:
    tickets = open_dataset("example/tickets").split("train").examples
    words = [word for row in tickets for word in row.fields["text"].split() if word.isalpha()]
    draws = random.Random(0)

    def document() -> str:
        return " ".join(f"{' '.join(draws.choices(words, k=9))} {draws.getrandbits(24)}" for _ in range(200))

    with (folder / "rows.csv").open("w") as file:
        file.write("text\n")
        file.writelines(f"{document()}\n" for _ in range(rows))
    with (folder / "cell.txt").open("w") as file:
        while file.tell() < 50_000_000:
            file.write(f"{document()} ")


def measure(program: str, *arguments: Path) -> str:
    process = subprocess.Popen([sys.executable, "-c", program, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    return (
        "failed" if status else f"{usage.ru_maxrss / 1024:,.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=12_000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder, options.rows)
        print(f"| Run | {options.rows:,} rows | One text of 50 MB |\n|---|--:|--:|")
        for number, run in enumerate(options.runs):
            rows = measure(ROWS, run, folder / "rows.csv", folder / f"answers-{number}.csv")
            print(f"| {run.name} | {rows} | {measure(CELL, run, folder / 'cell.txt')} |", flush=True)


if __name__ == "__main__":
    main()
