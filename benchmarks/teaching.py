"""Measure a zero-shot teacher, and the small student that it teaches from unlabelled rows.

    python benchmarks/teaching.py FOLDER --teachers HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/teaching.py FOLDER --teachers facebook/bart-large-mnli --split validation --no-student

FOLDER has train.csv, validation.csv and test.csv, each with a text and a label, in that order. Ten of its
classes are drawn at random. The teacher sees only their names, and the student only the teacher's labels.
Speeds are rows per CPU second on one thread, with the model loaded already.
"""

import argparse
import csv
import logging
import os
import random
import tempfile
import time
from pathlib import Path

import torch

import gluetune
from gluetune.backbones.pretrained import Pretrained


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": text, "label": label} for text, label in list(csv.reader(file))[1:]]


def write(path, rows, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def show(name, run, rows):
    """Print a run's accuracy on `rows`, and its speed."""
    texts = [row["text"] for row in rows]
    run.predict(texts[:1])
    began = time.process_time()
    answers = run.predict(texts)
    speed = len(rows) / (time.process_time() - began)
    right = sum(answer.prediction == row["label"] for answer, row in zip(answers, rows, strict=True))
    print(f"| {name} | {len(rows)} | {100 * right / len(rows):.1f} | {speed:.1f} |", flush=True)


def as_run(teacher, classes, rows, out):
    """Return the teacher as a run, which asks as `--teacher` does. The one row is never learned."""
    if Pretrained.find(teacher).labels:
        unlabelled = [{"text": rows[0]["text"]}]
        return gluetune.train(unlabelled, model=teacher, method="zero-shot", classes=classes, out=out)
    gluetune.evaluate(teacher, rows, classes=classes, answer_by="likelihood", limit=1, out=out)
    return gluetune.load(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teachers", nargs="+", required=True)
    parser.add_argument("--student", default="probe", help="The student's method.")
    parser.add_argument("--no-student", action="store_true")
    parser.add_argument("--split", default="test")
    parser.add_argument("--limit", type=int, help="Score a sample of this many rows.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gluetune").setLevel(logging.ERROR)

    training, scored = (read(args.folder / f"{split}.csv") for split in ("train", args.split))
    names = sorted({row["label"] for row in training})
    classes = sorted(random.Random(0).sample(names, min(10, len(names))))
    training, scored = ([row for row in rows if row["label"] in classes] for rows in (training, scored))
    scored = random.Random(0).sample(scored, min(args.limit or len(scored), len(scored)))
    print(f"{len(training)} unlabelled rows of {', '.join(classes)}\n")
    print("| Model | Rows | Accuracy | Rows/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["GLUETUNE_HOME"] = str(folder / "home")
        unlabelled = write(folder / "unlabelled.csv", training, ["text"])
        usual = {"method": args.student, "validation": 0, "classes": classes}
        for number, teacher in enumerate(args.teachers):
            show(teacher, as_run(teacher, classes, scored, folder / f"teacher{number}"), scored)
            if not args.no_student:
                student = gluetune.train(
                    unlabelled, teacher=teacher, out=folder / f"student{number}", **usual
                )
                show(f"Its student, {args.student}", student, scored)
        if not args.no_student:
            show(
                "The student on the true labels",
                gluetune.train(training, out=folder / "true", **usual),
                scored,
            )


if __name__ == "__main__":
    main()
