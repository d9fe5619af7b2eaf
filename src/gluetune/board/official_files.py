"""Write a benchmark's examples in the file formats in which GLUE and SuperGLUE distribute them."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from gluetune.analysis.submitted.official import WRITTEN_AS_DIGITS, official_idx
from gluetune.data import official
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.task import Example, Task

_JsonObject = dict[str, Any]

_PAIR = "index|sentence1|sentence2"
_MRPC = "#1 ID|#2 ID|#1 String|#2 String"
_STSB = "index|genre|filename|year|old_index|source1|source2|sentence1|sentence2"
_MNLI = (
    "index|promptID|pairID|genre|sentence1_binary_parse|sentence2_binary_parse|sentence1_parse|"
    "sentence2_parse|sentence1|sentence2"
)
# With labels and without. Columns that no task reads stay, empty, because other tools count columns.
_HEADERS = {
    "glue/cola": ("source|label|mark|sentence", "index|sentence"),
    "glue/sst2": ("sentence|label", "index|sentence"),
    "glue/mrpc": (f"Quality|{_MRPC}", f"index|{_MRPC}"),
    "glue/stsb": (f"{_STSB}|score", _STSB),
    "glue/qqp": ("id|qid1|qid2|question1|question2|is_duplicate", "id|question1|question2"),
    "glue/mnli": (f"{_MNLI}|label1|gold_label", _MNLI),
    "glue/qnli": ("index|question|sentence|label", "index|question|sentence"),
}
_LABEL_COLUMNS = ("label", "Quality", "score", "is_duplicate", "gold_label")
_BREAKS_A_ROW = str.maketrans("\t\r\n", "   ")


def official_path(benchmark: Benchmark, split: str) -> Path:
    """Return the path of a benchmark's split inside a data folder."""
    if benchmark.name == "glue/ax":
        return Path(benchmark.folder, "diagnostic.tsv")
    return official.locate(benchmark, Path(benchmark.folder), split)


def write_official(path: Path, task: Task, examples: Sequence[Example]) -> None:
    """Write examples as GLUE's TSV or SuperGLUE's JSON Lines, according to the suffix of `path`."""
    lines = _tsv_lines(task, examples) if path.suffix == ".tsv" else map(json.dumps, _entries(task, examples))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def _label(task: Task, row: Example) -> Any:
    """Return a row's label as the official files spell it: a name, a class number or a boolean."""
    if task.name in WRITTEN_AS_DIGITS:
        return task.classes.index(str(row.label))
    return row.label == "True" if task.classes == ("False", "True") else row.label


def _tsv_lines(task: Task, examples: Sequence[Example]) -> Iterator[str]:
    """Yield the lines of a GLUE file. CoLA's labelled files have no header."""
    labelled = examples[0].label is not None
    header = _HEADERS.get(task.name, (f"{_PAIR}|label", _PAIR))[not labelled].split("|")
    if not (labelled and task.name == "glue/cola"):
        yield "\t".join(header)
    for row in examples:
        first, second = row.fields[task.fields[0]], row.fields[task.fields[-1]]
        cells = {"index": row.id, "id": row.id, "#1 String": first, "#2 String": second}
        cells |= {"sentence1": first, "sentence2": second, **row.fields}
        if labelled:
            cells |= dict.fromkeys(_LABEL_COLUMNS, str(_label(task, row)))
        yield "\t".join(cells.get(column, "").translate(_BREAKS_A_ROW) for column in header)


def _entries(task: Task, examples: Sequence[Example]) -> Iterator[_JsonObject]:
    """Yield the objects of a SuperGLUE file: one per row or, for MultiRC and ReCoRD, per passage."""
    nest = {"superglue/multirc": _multirc_passage, "superglue/record": _record_passage}.get(task.name)
    if nest is None:
        return (_flat(task, row) for row in examples)
    passages = groupby(examples, lambda row: str(row.group))
    return ({"idx": official_idx(group), **nest(task, list(rows))} for group, rows in passages)


def _id_and_label(task: Task, row: Example) -> _JsonObject:
    return {"idx": official_idx(row.id)} | ({} if row.label is None else {"label": _label(task, row)})


def _flat(task: Task, row: Example) -> _JsonObject:
    """Return one row's object, with the word positions that WiC and WSC carry."""
    entry: _JsonObject = dict(row.fields)
    for number, (field, start, end) in enumerate(row.spans, 1):
        if task.name == "superglue/wic":
            entry |= {f"start{number}": start, f"end{number}": end}
        else:
            target = entry.setdefault("target", {})
            target[f"span{number}_index"] = row.fields[field].count(" ", 0, start)
            target[f"span{number}_text"] = entry.pop(f"span{number}_text")
    return entry | _id_and_label(task, row)


def _multirc_passage(task: Task, rows: list[Example]) -> _JsonObject:
    """Nest one passage's rows as MultiRC does, with answers inside questions."""
    by_question = groupby(rows, lambda row: ((row.tags or {})["question"], row.fields["question"]))
    questions = [
        {
            "question": question,
            "idx": official_idx(number),
            "answers": [{"text": row.fields["answer"], **_id_and_label(task, row)} for row in answers],
        }
        for (number, question), answers in by_question
    ]
    return {"passage": {"text": rows[0].fields["paragraph"], "questions": questions}}


def _record_passage(task: Task, rows: list[Example]) -> _JsonObject:
    """Nest one passage's rows as ReCoRD does, with its entities' spans and its queries."""
    text = rows[0].fields["passage"]
    mentions = _mentions(text, rows[0].choices)
    queries = []
    for row in rows:
        query: _JsonObject = {"query": row.fields["query"], "idx": official_idx(row.id)}
        if isinstance(row.label, tuple):
            query["answers"] = [mention for name in row.label for mention in _mentions(text, [name])]
        queries.append(query)
    entities = [{"start": mention["start"], "end": mention["end"]} for mention in mentions]
    return {"passage": {"text": text, "entities": entities}, "qas": queries}


def _mentions(text: str, names: Sequence[str]) -> list[_JsonObject]:
    """Return the spans, with inclusive ends, of the entities `names`, given in order of first mention."""
    mentions = []
    earliest = 0
    for name in names:
        anywhere = re.compile(re.escape(name))
        whole_words = re.compile(rf"(?<!\w){anywhere.pattern}(?!\w)")
        found = list(whole_words.finditer(text, earliest)) or list(anywhere.finditer(text))
        mentions += [{"start": match.start(), "end": match.end() - 1, "text": name} for match in found]
        earliest = found[0].end() if found else earliest
    return mentions
