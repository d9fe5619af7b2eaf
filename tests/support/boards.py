"""Boards whose labels the tests know, and servers for them."""

import csv
import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from random import Random
from string import ascii_lowercase
from zipfile import ZipFile

import gluetune.board
from gluetune.analysis.submitted.official import official_text
from gluetune.board.store import Board
from gluetune.data.dataset import Split
from gluetune.tasks.catalog import BENCHMARKS

CLASSES = ("ham", "spam")
NAMES = ("Ada", "Boris", "Chen")


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_messages(path, count, first=0):
    """Sorted by label, with ids that tell it: the worst case for a board."""
    labels = [CLASSES[2 * row >= count] for row in range(count)]
    rows = [(f"{label}-{row}", f"message number {row}", label) for row, label in enumerate(labels, first)]
    return write_csv(path, ("id", "text", "label"), rows)


def as_csv(predictions):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "prediction"), *predictions.items()])
    return text.getvalue().encode()


def as_zip(files, **options):
    with ZipFile(packed := io.BytesIO(), "w", **options) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


class Contest:
    """A board with three entrants, seen with the organiser's knowledge."""

    def __init__(self, folder, tasks, names=NAMES, **options):
        self.folder = folder
        self.created = gluetune.board.create(folder, tasks, **{"seed": 0} | options)
        tokens = folder.with_name(f"{folder.name}-tokens.csv")
        gluetune.board.invite(folder, [{"name": name} for name in names], out=tokens)
        self.tokens = {row["name"]: row["token"] for row in read_csv(tokens)}
        with Board(folder) as board:
            _, self.hidden_test = board.hidden_test()
        self.rows = next(iter(self.hidden_test.tasks[0].rows.values()))
        self.public = [row for row in self.rows if row.public]
        self.private = [row for row in self.rows if not row.public]

    def answers(self, public_errors=0, private_errors=0):
        wrong = {row.id for row in (*self.public[:public_errors], *self.private[:private_errors])}
        return {row.id: CLASSES[CLASSES.index(row.label) ^ (row.id in wrong)] for row in self.rows}

    def file(self, public_errors=0, private_errors=0):
        return as_csv(self.answers(public_errors, private_errors))

    def downloaded(self, name):
        """Return the rows of a CSV file in the download."""
        with ZipFile(self.folder / "download.zip") as archive:
            return list(csv.DictReader(io.StringIO(archive.read(name).decode())))

    def suite_files(self):
        """Return perfect predictions for a suite in its official format, by file name."""
        files = {}
        for summary, hidden in zip(self.created.tasks, self.hidden_test.tasks, strict=True):
            for name, rows in zip(summary.answer_files, hidden.rows.values(), strict=True):
                labels = [row.label[0] if isinstance(row.label, tuple) else row.label for row in rows]
                split = Split("test", [row.example() for row in rows], len(rows))
                files[name] = official_text(BENCHMARKS[summary.name], split, labels)
        return files

    def bearer(self, name="Ada"):
        return {"Authorization": f"Bearer {self.tokens[name]}"}

    def send(self, content, name="Ada", filename="mine.csv", http=None, **fields):
        return (http or self.http).post(
            "/api/submissions", headers=self.bearer(name), files={"file": (filename, content)}, data=fields
        )

    def account(self, name="Ada"):
        return self.http.get("/api/account", headers=self.bearer(name)).json()

    def ranking(self, route="/api/ranking"):
        """Once its rank ranges are in."""
        return wait_for(lambda: not (ranking := self.http.get(route).json())["updating"] and ranking)


def wait_for(condition, seconds=120):
    last = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < last, "Timed out."
        time.sleep(0.02)
    return found


@contextmanager
def serving(folder, log, *flags):
    """`gluetune board serve` in a process of its own. Yields its address and the process."""
    import httpx

    command = [sys.executable, "-m", "gluetune", "board", "serve", str(folder), "--port", "0", *flags]
    with log.open("w") as stream:
        process = subprocess.Popen(command, stderr=stream, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    try:
        wait_for(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        url = re.search(r"http://\S+", log.read_text())[0]
        httpx.get(f"{url}/health", timeout=120).raise_for_status()
        yield url, process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def write_splits(folder, size=100):
    """Write train, validation and test files of one size, with three labels and no ids of their own."""
    random = Random(1)
    for split in ("train", "validation", "test"):
        labels = random.choices(("billing", "returns", "shipping"), k=size)
        words = ("".join(random.choices(ascii_lowercase, k=8)) for _ in labels)
        rows = [
            (f"My {word} order has a {label} problem", label)
            for word, label in zip(words, labels, strict=True)
        ]
        write_csv(folder / f"{split}.csv", ("text", "label"), rows)
    return folder
