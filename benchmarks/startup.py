"""Time whole commands, in which start-up counts, against scripts that use the usual libraries.

    python benchmarks/startup.py [predict] [bulk] [train] [--repeats N] [--task TASK]

`predict` answers one row, against a script that calls transformers' `pipeline`. `bulk` predicts many rows
with `tfidf`, against an equivalent scikit-learn pipeline. `train` times `--help`, and a run of one step on
40,000 and on 400,000 rows. The systems of a table take turns, and each figure is the median of its repeats.
"""

import argparse
import compileall
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import joblib
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import gluetune
from gluetune.data.sources import open_dataset

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "a plain made up row has about forty tokens in two fields like an inference pair".split()  # noqa: SIM905
TRAINING_ROWS, BULK_ROWS = 10_000, 50_000

PIPELINE = """
import sys, transformers
print(transformers.pipeline("text-classification", sys.argv[1])("A fine film."))
"""
FROM_PYTHON = "import sys, gluetune; print(gluetune.load(sys.argv[1]).predict('A fine film.'))"
SCIKIT_LEARN = """
import csv, sys, joblib
texts = [row["text"] for row in csv.DictReader(open(sys.argv[2], newline="", encoding="utf-8"))]
csv.writer(sys.stdout).writerows(zip(texts, joblib.load(sys.argv[1]).predict(texts)))
"""


def python(*arguments: object) -> str:
    """Run Python in a new process, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


command = partial(python, "-m", "gluetune")


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds of wall clock and of CPU that `work` takes, with any processes that it starts."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    return time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def race(title: str, systems: Mapping[str, Callable[[], object]], repeats: int) -> None:
    """Print each system's times, and their ratios to the first one's. An untimed round fills the caches."""
    _, *rounds = ([timed(work) for work in systems.values()] for _ in range(1 + repeats))
    times = [tuple(map(median, zip(*turns, strict=True))) for turns in zip(*rounds, strict=True)]
    print(f"\n| {title} | Seconds | × the first | CPU seconds | × the first |\n|---|--:|--:|--:|--:|")
    for name, (wall, cpu) in zip(systems, times, strict=True):
        print(
            f"| {name} | {wall:.2f} | {wall / times[0][0]:.2f} | {cpu:.2f} | {cpu / times[0][1]:.2f} |",
            flush=True,
        )


def write_csv(path: Path, header: list[str], rows: Iterable[Iterable[object]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def labelled_rows(task: str) -> list[tuple[str, object]]:
    """Return the text and the label of each of the task's training rows, shuffled."""
    rows = [(" ".join(row.fields.values()), row.label) for row in open_dataset(task).split("train").examples]
    return random.Random(0).sample(rows, len(rows))


def train_on(rows: list[tuple[str, object]], out: Path, *flags: object) -> Path:
    table = write_csv(out.with_suffix(".csv"), ["text", "label"], rows)
    command("train", table, "--validation", 0, "--out", out, *flags)
    return out


def one_row(folder: Path, options: argparse.Namespace) -> None:
    rows = labelled_rows(options.task)[:TRAINING_ROWS]
    tfidf = train_on(rows, folder / "tfidf", "--method", "tfidf")
    lora = train_on(rows[:500], folder / "lora", "--model", CLASSIFIER, "--method", "lora", "--steps", 1)
    table = write_csv(folder / "one.csv", ["text"], [["A fine film."]])
    systems = {
        "A `pipeline` script": partial(python, "-c", PIPELINE, CLASSIFIER),
        "`gluetune predict`, the same model": partial(command, "predict", CLASSIFIER, table),
        "`gluetune predict`, a `lora` run on it": partial(command, "predict", lora, table),
        "A script that calls `gluetune.load` on that run": partial(python, "-c", FROM_PYTHON, lora),
        "`gluetune predict`, a `tfidf` run": partial(command, "predict", tfidf, table),
    }
    race("One row", systems, options.repeats)


def bulk(folder: Path, options: argparse.Namespace) -> None:
    rows = labelled_rows(options.task)
    texts = [text for text, _ in islice(cycle(rows), TRAINING_ROWS, TRAINING_ROWS + BULK_ROWS)]
    table = write_csv(folder / "many.csv", ["text"], zip(texts, strict=True))
    run = gluetune.load(train_on(rows[:TRAINING_ROWS], folder / "tfidf", "--method", "tfidf"))
    half = partial(TfidfVectorizer, sublinear_tf=True, max_features=50_000)
    words = half(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
    theirs = make_pipeline(
        make_union(words, half(analyzer="char_wb", ngram_range=(2, 5))), LinearSVC(tol=1e-2)
    )
    joblib.dump(theirs.fit(*zip(*rows[:TRAINING_ROWS], strict=True)), stored := folder / "pipeline.joblib")
    loaded = {
        "scikit-learn's `predict`": partial(theirs.predict, texts),
        "`Run.predict`": partial(run.predict, texts),
    }
    race(f"{BULK_ROWS:,} texts in memory", loaded, options.repeats)
    processes = {
        "A scikit-learn script": partial(python, "-c", SCIKIT_LEARN, stored, table),
        "`gluetune predict`": partial(command, "predict", run.path, table),
    }
    race("The same from a CSV file to CSV", processes, options.repeats)


def write_pairs(path: Path, rows: int) -> None:
    draw = random.Random(rows)
    made_up = (
        [*(" ".join(draw.choices(WORDS, k=k)) for k in (25, 12)), draw.choice("abc")] for _ in range(rows)
    )
    write_csv(path, ["text", "text_pair", "label"], made_up)


def training(folder: Path, options: argparse.Namespace) -> None:
    print(f"\n--help: {median(timed(partial(command, '--help'))[0] for _ in range(options.repeats)):.2f} s")
    for rows in (40_000, 400_000):
        (data := folder / str(rows)).mkdir()
        write_pairs(data / "train.csv", rows)
        write_pairs(data / "validation.csv", 20)
        out = folder / f"run-{rows}"
        seconds, _ = timed(
            partial(
                command, "train", data, "--model", ENCODER, "--method", "lora", "--steps", 1, "--out", out
            )
        )
        memory = json.loads((out / "run.json").read_bytes())["cost"]["peak_memory_mb"]
        print(f"{rows:,} rows: a run of one step takes {seconds:.1f} s and {memory:.0f} MB", flush=True)


PARTS = {"predict": one_row, "bulk": bulk, "train": training}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--task", default="glue/sst2", help="a task or a table with one class for each row")
    options = parser.parse_args()
    # pip has compiled the other libraries, and a clone may have no bytecode yet.
    compileall.compile_dir(Path(gluetune.__file__).parent, quiet=1)
    for part in [PARTS[name] for name in options.parts]:
        with TemporaryDirectory() as folder:
            part(Path(folder), options)


if __name__ == "__main__":
    main()
