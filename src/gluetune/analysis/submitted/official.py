"""Formats predictions as the GLUE and SuperGLUE servers expect them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, mode
from typing import Any

from gluetune.data.dataset import Split
from gluetune.messages import Notice
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.task import Example, Label, Task

#: The tasks whose official files give a class as its index. For the others, toolkits disagree on the order.
WRITTEN_AS_DIGITS = frozenset(
    {"glue/cola", "glue/sst2", "glue/mrpc", "glue/qqp", "glue/wnli", "superglue/copa", "superglue/multirc"}
)
#: WSC alone keeps the capitals of True and False.
_WRITTEN_IN_LOWER_CASE = ("superglue/boolq", "superglue/wic")
_DECIMALS = 3
_MNLI_ENDINGS = {"matched": "-m", "mismatched": "-mm"}


def official_file(benchmark: Benchmark, split: str = "") -> str:
    """Return the file name that the benchmark's server expects, such as `MNLI-mm.tsv` or `BoolQ.jsonl`."""
    ending = _MNLI_ENDINGS.get(split.rpartition("_")[2], "")
    return f"{benchmark.title}{ending}.{'tsv' if benchmark.name.startswith('glue/') else 'jsonl'}"


def official_text(benchmark: Benchmark, split: Split, labels: Sequence[Label]) -> str:
    """Return the content of the official file for a split, given its predicted labels in row order."""
    task = benchmark.task
    rows = [(example, _spelled(task, label)) for example, label in zip(split.examples, labels, strict=True)]
    if benchmark.name.startswith("glue/"):
        lines = ["index\tprediction", *(f"{example.id}\t{value}" for example, value in rows)]
    elif benchmark.name == "superglue/multirc":
        lines = [json.dumps(passage) for passage in _multirc_passages(rows)]
    else:
        lines = [json.dumps({"idx": official_idx(example.id), "label": value}) for example, value in rows]
    return "\n".join(lines) + "\n"


def as_submitted(task: Task, label: Label) -> Label:
    """Clip a predicted number to the task's range and round it. Other labels are unchanged."""
    if task.bounds is None or not isinstance(label, int | float):
        return label
    return round(min(max(task.bounds[0], label), task.bounds[1]), _DECIMALS)


def majority_labels(task: Task, training: Split, split: Split) -> list[Label]:
    """Return a baseline prediction for each row of `split`, without a model.

    It is the commonest training label, or the mean of numbers, or in ReCoRD the most mentioned entity.
    """
    if task.kind == "entity":
        return [max(example.choices, key=example.fields["passage"].count) for example in split.examples]
    seen: list[Any] = [example.label for example in training.examples]
    return [fmean(seen) if task.kind == "number" else mode(seen)] * len(split)


def check_official_rows(benchmark: Benchmark, split: Split) -> Iterator[Notice]:
    """Warn if a split's row count or ids show that it is not the official one that the server holds."""
    file = official_file(benchmark, split.name)
    if len(split) != split.full_size:
        yield Notice(
            "wrong_count",
            f"{file} has {len(split):,} predictions, and the official {split.name} split has "
            f"{split.full_size:,} rows. Predict from the official file.",
        )
    elif split.name.startswith("test") and benchmark.name.startswith("glue/"):
        for position, example in enumerate(split.examples):
            if example.id != str(position):
                yield Notice(
                    "wrong_ids",
                    f"{file} has the index {example.id!r} where the official rows, which count from 0, have "
                    f"{position}. Predict from the official file.",
                )
                return


def _spelled(task: Task, label: Label) -> Any:
    """Return a label as the task's official file spells it."""
    if task.kind == "number":
        return f"{label:.{_DECIMALS}f}"
    if task.name in WRITTEN_AS_DIGITS:
        return task.classes.index(str(label))
    return str(label).lower() if task.name in _WRITTEN_IN_LOWER_CASE else label


def _multirc_passages(rows: Sequence[tuple[Example, Any]]) -> Iterator[dict[str, Any]]:
    """Nest MultiRC's predictions as its official file does: answers in questions, in passages."""
    passages: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for example, value in rows:
        question = (example.tags or {})["question"]
        passages[str(example.group)][question].append({"idx": official_idx(example.id), "label": value})
    for passage, questions in passages.items():
        asked = [{"idx": official_idx(idx), "answers": answers} for idx, answers in questions.items()]
        yield {"idx": official_idx(passage), "passage": {"questions": asked}}


def official_idx(text: str) -> int | str:
    """Return an id as a number if it is all digits, even for AX-b, whose data file has string ids."""
    return int(text) if text.isdecimal() else text
