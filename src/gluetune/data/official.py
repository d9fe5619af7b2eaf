"""The files that GLUE and SuperGLUE distribute, read into records of the hub's shape."""

import json
from collections.abc import Iterator
from pathlib import Path

from gluetune.data import treebank
from gluetune.data.records import CATEGORIES, MALFORMED, Faults, Record
from gluetune.errors import UsageError
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.treebank import TREEBANKS

_COLA_COLUMNS = ["source", "label", "author's mark", "sentence"]

_HUB_COLUMNS = {
    "index": "idx",
    "Quality": "label",
    "score": "label",
    "is_duplicate": "label",
    "gold_label": "label",
    "Label": "label",
    "#1 String": "sentence1",
    "#2 String": "sentence2",
    "Premise": "premise",
    "Hypothesis": "hypothesis",
    "Lexical Semantics": "lexical-semantics",
    "Predicate-Argument Structure": "predicate-argument-structure",
    "Logic": "logic",
    "Knowledge": "knowledge",
}


def locate(benchmark: Benchmark, folder: Path, split: str) -> Path:
    """Where a split's file belongs in the benchmark's own folder."""
    if benchmark.name in TREEBANKS:
        return treebank.locate(folder, split)
    if benchmark.name == "glue/ax":
        labelled = folder / "diagnostic-full.tsv"
        unlabelled = folder / "diagnostic.tsv"
        return unlabelled if unlabelled.exists() and not labelled.exists() else labelled
    if benchmark.name.startswith("glue/"):
        return folder / f"{split.replace('validation', 'dev')}.tsv"
    if "train" not in benchmark.sizes:
        return folder / f"{benchmark.title}.jsonl"
    return folder / f"{split.replace('validation', 'val')}.jsonl"


def read(benchmark: Benchmark, path: Path, faults: Faults) -> Iterator[tuple[int, Record]]:
    """Yield each record with the number of its line."""
    reader = _read_tsv if path.suffix == ".tsv" else _read_json_lines
    return reader(benchmark, path, faults)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    # Read as bytes: only a line feed ends a row, and an undecodable line can be named.
    try:
        with path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                if line := raw.rstrip(b"\r\n").decode("utf-8-sig" if number == 1 else "utf-8"):
                    yield number, line
    except UnicodeDecodeError:
        raise UsageError(
            "bad_data", f"Line {number} of {path} is not UTF-8. Replace the file with the official one."
        ) from None
    except OSError as error:
        raise UsageError(
            "unreadable_data", f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
        ) from None


def _read_tsv(benchmark: Benchmark, path: Path, faults: Faults) -> Iterator[tuple[int, Record]]:
    # Not the csv module: quote marks are ordinary characters here, and honouring them merges rows.
    lines = _lines(path)
    if benchmark.name == "glue/cola" and path.stem != "test":
        header = _COLA_COLUMNS
    elif first := next(lines, None):
        header = first[1].split("\t")
    else:
        return
    columns = _wanted_columns(benchmark, header, path)
    for position, (number, line) in enumerate(lines):
        cells = line.split("\t")
        if len(cells) != len(header):
            faults.skip(number, ValueError(f"it has {len(cells)} columns, not {len(header)}"))
            continue
        record: Record = {name: cells[column] for name, column in columns.items()}
        record.setdefault("idx", position)
        yield number, record


def _wanted_columns(benchmark: Benchmark, header: list[str], path: Path) -> dict[str, int]:
    fields = benchmark.task.fields
    renamed = _HUB_COLUMNS
    if "premise" in fields:
        renamed = {**renamed, "sentence1": "premise", "sentence2": "hypothesis"}
    columns = {renamed.get(name, name): column for column, name in enumerate(header)}
    if missing := [field for field in fields if field not in columns]:
        raise UsageError(
            "bad_data",
            f"The header on line 1 of {path} has no column for {' or '.join(missing)}, so this is not "
            f"GLUE's file of {benchmark.title}. Replace it with the official one.",
        )
    return {name: columns[name] for name in (*fields, "idx", "label", *CATEGORIES) if name in columns}


def _read_json_lines(benchmark: Benchmark, path: Path, faults: Faults) -> Iterator[tuple[int, Record]]:
    flatten = _NESTED.get(benchmark.name, lambda entry: [entry])
    for number, line in _lines(path):
        try:
            records = flatten(_json_object(line))
        except MALFORMED as error:
            faults.skip(number, error)
            continue
        for record in records:
            yield number, record


def _json_object(line: str) -> Record:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON from column {error.colno}") from None
    if not isinstance(entry, dict):
        raise ValueError("it is not a JSON object")
    return entry


def _multirc_answers(entry: Record) -> list[Record]:
    passage = entry["passage"]
    return [
        {
            "paragraph": passage["text"],
            "question": question["question"],
            "answer": answer["text"],
            "label": answer.get("label"),
            "idx": {"paragraph": entry["idx"], "question": question["idx"], "answer": answer["idx"]},
        }
        for question in passage["questions"]
        for answer in question["answers"]
    ]


def _record_queries(entry: Record) -> list[Record]:
    text = entry["passage"]["text"]
    mentions = [
        {"text": text[entity["start"] : entity["end"] + 1], "start": entity["start"]}  # Ends are inclusive.
        for entity in entry["passage"]["entities"]
    ]
    return [
        {
            "passage": text,
            "query": query["query"],
            "entity_spans": mentions,
            "answers": [answer["text"] for answer in query.get("answers", ())],
            "idx": {"passage": entry["idx"], "query": query["idx"]},
        }
        for query in entry["qas"]
    ]


_NESTED = {
    "superglue/multirc": _multirc_answers,
    "superglue/record": _record_queries,
    "superglue/wsc": lambda entry: [{**entry, **entry["target"]}],
}
