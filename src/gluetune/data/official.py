"""Reading the official GLUE and SuperGLUE files into records that have the same columns as the hub's."""

import json
from collections.abc import Iterator
from pathlib import Path

from gluetune.data import treebank
from gluetune.data.records import CATEGORIES, MALFORMED, Record, RowProblems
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
    """Return the path at which the official layout keeps a split, inside the benchmark's `folder`."""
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


def read(benchmark: Benchmark, path: Path, problems: RowProblems) -> Iterator[tuple[int, Record]]:
    """Yield each record of an official file with its line number, and report bad lines to `problems`."""
    reader = _read_tsv if path.suffix == ".tsv" else _read_json_lines
    return reader(benchmark, path, problems)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a UTF-8 file that is not empty."""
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


def _read_tsv(benchmark: Benchmark, path: Path, problems: RowProblems) -> Iterator[tuple[int, Record]]:
    """Yield the records of one of GLUE's TSV files, skipping lines with the wrong number of columns."""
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
            problems.skip(number, ValueError(f"it has {len(cells)} columns, not {len(header)}"))
            continue
        record: Record = {name: cells[column] for name, column in columns.items()}
        record.setdefault("idx", position)
        yield number, record


def _wanted_columns(benchmark: Benchmark, header: list[str], path: Path) -> dict[str, int]:
    """Map the hub's name of each column that is needed to its position in a GLUE file's `header`."""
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


def _read_json_lines(benchmark: Benchmark, path: Path, problems: RowProblems) -> Iterator[tuple[int, Record]]:
    """Yield the records of one of SuperGLUE's JSON Lines files, where a line may hold several."""
    flatten = _NESTED.get(benchmark.name, lambda item: [item])
    for number, line in _lines(path):
        try:
            records = flatten(_json_object(line))
        except MALFORMED as error:
            problems.skip(number, error)
            continue
        for record in records:
            yield number, record


def _json_object(line: str) -> Record:
    """Parse a line as a JSON object, and raise `ValueError` with the reason if it is not one."""
    try:
        item = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON from column {error.colno}") from None
    if not isinstance(item, dict):
        raise ValueError("it is not a JSON object")
    return item


def _multirc_answers(item: Record) -> list[Record]:
    """Flatten a MultiRC passage into one record for each candidate answer to each question."""
    passage = item["passage"]
    return [
        {
            "paragraph": passage["text"],
            "question": question["question"],
            "answer": answer["text"],
            "label": answer.get("label"),
            "idx": {"paragraph": item["idx"], "question": question["idx"], "answer": answer["idx"]},
        }
        for question in passage["questions"]
        for answer in question["answers"]
    ]


def _record_queries(item: Record) -> list[Record]:
    """Flatten a ReCoRD passage into one record for each of its queries."""
    text = item["passage"]["text"]
    mentions = [
        {"text": text[entity["start"] : entity["end"] + 1], "start": entity["start"]}  # Ends are inclusive.
        for entity in item["passage"]["entities"]
    ]
    return [
        {
            "passage": text,
            "query": query["query"],
            "entity_spans": mentions,
            "answers": [answer["text"] for answer in query.get("answers", ())],
            "idx": {"passage": item["idx"], "query": query["idx"]},
        }
        for query in item["qas"]
    ]


_NESTED = {
    "superglue/multirc": _multirc_answers,
    "superglue/record": _record_queries,
    "superglue/wsc": lambda item: [{**item, **item["target"]}],
}
