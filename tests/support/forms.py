"""Made-up labelled rows, written as labelling tools and data sets write them."""

import csv
import json
import re
import shlex
from pathlib import Path

from gluetune.data.sources import open_dataset

#: Small files in forms that people use. Their rows are made up and model-labelled.
CASES = Path(__file__).parents[1] / "data" / "tables" / "cases"
TEXTS = [f"message number {n} about a parcel" for n in range(60)]


def table(**columns):
    """Return 60 rows, with each short column repeated to fill them."""
    return [{name: cells[n % len(cells)] for name, cells in columns.items()} for n in range(60)]


def read(source, **options):
    """Return the task, each example's text and label, and the warnings as one string."""
    dataset = open_dataset(source, **options)
    rows = [(row.fields["text"], row.label) for row in dataset.corpus().examples]
    return dataset.task, rows, "\n".join(notice.message for notice in dataset.notices)


def offered(message):
    """Return each option that a message spells out with its value, as keywords of `open_dataset`."""
    found = re.findall(r"--(kind|skip-label|separator|encoding) ('[^']*'|\S*[^\s,.;])", str(message))
    return [{name.replace("-", "_"): shlex.split(value)[0]} for name, value in found]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="")
    return path


def write_jsonl(path, records):
    return write_lines(path, map(json.dumps, records))


def write_json(path, records):
    return write_lines(path, [json.dumps(records, ensure_ascii=False)])


def write_csv(path, records):
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, dict.fromkeys(key for record in records for key in record))
        writer.writeheader()
        writer.writerows(records)
    return path


def annotation(*choices, **more):
    """Return one of Label Studio's annotations, for a control called `topic`."""
    result = {"from_name": "topic", "to_name": "text", "type": "choices", "value": {"choices": list(choices)}}
    return {"completed_by": 1, "result": [result], "was_cancelled": False} | more


def _label_studio(folder, rows, _):
    tasks = [
        {"id": n, "annotations": [annotation(*labels)], "file_upload": "rows.csv", "data": {"text": text}}
        for n, (text, labels) in enumerate(rows)
    ]
    return write_json(folder / "rows.json", tasks)


def _label_studio_rows(rows, spell):
    return [
        {"annotation_id": n, "annotator": n % 2, "id": n, "lead_time": 1.5, "text": text}
        | {"topic": labels[0] if len(labels) == 1 else spell({"choices": labels})}
        for n, (text, labels) in enumerate(rows)
    ]


def _doccano(rows, spell):
    return [
        {"id": n, "text": text, "label": spell(labels), "Comments": ""}
        for n, (text, labels) in enumerate(rows)
    ]


def _prodigy_choice(folder, rows, classes):
    options = [{"id": name, "text": name} for name in classes]
    records = [
        {"text": text, "_input_hash": n, "options": options, "accept": labels, "answer": "accept"}
        for n, (text, labels) in enumerate(rows)
    ]
    return write_jsonl(folder / "rows.jsonl", records)


def _prodigy_binary(folder, rows, classes):
    records = [
        {"text": text, "_input_hash": n, "label": name, "answer": "accept" if name in labels else "reject"}
        for name in classes
        for n, (text, labels) in enumerate(rows)
    ]
    return write_jsonl(folder / "rows.jsonl", records)


def _cats(labels, classes, spell):
    return {"cats": {name: spell(name in labels) for name in classes}}


def _chat(folder, rows, _):
    turns = [
        zip(["system", "user", "assistant"], ["Sort it.", text, "; ".join(labels)], strict=True)
        for text, labels in rows
    ]
    records = [{"messages": [{"role": role, "content": said} for role, said in each]} for each in turns]
    return write_jsonl(folder / "rows.jsonl", records)


def _class_folders(folder, rows, _):
    for n, (text, (label,)) in enumerate(rows):
        write_lines(folder / label / f"{n:03}.txt", [text])
    return folder


def _parallel(folder, rows, _):
    write_lines(folder / "train_text.txt", [text for text, _ in rows])
    write_lines(folder / "train_labels.txt", [";".join(labels) for _, labels in rows])
    return folder


#: Each takes a folder, rows of a text and its labels, and all the classes, and returns the path to read.
WRITERS = {
    "Label Studio JSON": _label_studio,
    "Label Studio JSON-MIN": lambda folder, rows, _: write_json(
        folder / "rows.json", _label_studio_rows(rows, dict)
    ),
    "Label Studio CSV": lambda folder, rows, _: write_csv(
        folder / "rows.csv", _label_studio_rows(rows, json.dumps)
    ),
    "doccano JSON Lines": lambda folder, rows, _: write_jsonl(folder / "rows.jsonl", _doccano(rows, list)),
    "doccano CSV": lambda folder, rows, _: write_csv(folder / "rows.csv", _doccano(rows, "#".join)),
    "Prodigy choice": _prodigy_choice,
    "Prodigy binary": _prodigy_binary,
    "spaCy lines": lambda folder, rows, classes: write_jsonl(
        folder / "rows.jsonl", [{"text": text} | _cats(labels, classes, float) for text, labels in rows]
    ),
    "spaCy pairs": lambda folder, rows, classes: write_json(
        folder / "rows.json", [[text, _cats(labels, classes, bool)] for text, labels in rows]
    ),
    "fastText": lambda folder, rows, _: write_lines(
        folder / "rows.train",
        [" ".join([*(f"__label__{name}" for name in labels), text]) for text, labels in rows],
    ),
    "chat": _chat,
    "folder per class": _class_folders,
    "parallel files": _parallel,
}
