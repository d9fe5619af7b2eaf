"""Which rows a run trains on, selects on and is scored on."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gluetune.api.running import private
from gluetune.data import sampling
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import EXAMPLES, open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice, log
from gluetune.methods import catalog
from gluetune.privacy.ledger import Ledger
from gluetune.recipes.request import Request
from gluetune.runs.folder import slug
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Task
from gluetune.tasks.templates import literal

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.2, 5000
_HOLDOUT_SHARE, _MOST_HOLDOUT_ROWS = 0.1, 1000


@dataclass
class Division:
    task: Task
    training: Split
    #: Cut from the training rows, to choose a checkpoint, class weights or thresholds.
    holdout: Split | None
    #: The rows that choose a checkpoint, if any do.
    selection: list[Split]
    scored: list[Split]
    notices: list[Notice]
    #: Where the rows came from, if they can be read again.
    address: str | None = None
    #: That of the training rows, if they are private.
    ledger: Ledger | None = None

    @property
    def splits(self) -> list[Split]:
        return [self.training, *filter(None, [self.holdout]), *self.scored]


def divide_all(
    sources: Sequence[Any], request: Request, table: TableOptions, *, takes_steps: bool
) -> list[Division]:
    """Among several tasks, the options for tables apply to each table and to no benchmark."""
    several = len(sources) > 1
    if several and isinstance(request.validation, str):
        raise UsageError(
            "bad_option", "--validation FILE fits one task. Give each task as a folder of splits."
        )
    tasks: list[Division] = []
    for source in sources:
        own_table: TableOptions = (
            {} if several and isinstance(source, str) and find_benchmark(source) else table
        )
        dividing = _divide_privately if request.epsilon else divide
        rows = dividing(source, request, own_table, takes_steps=takes_steps)
        headline_metrics(rows.task, request.metric)
        if slug(rows.task.name) in (slug(own.task.name) for own in tasks):
            raise UsageError(
                "same_task", f"Two of the tasks are called {rows.task.name}. Rename or drop one."
            )
        tasks.append(replace(rows, task=_with_prefix(rows.task)) if several else rows)
    return tasks


def _with_prefix(task: Task) -> Task:
    """T5 has one output layer for all tasks, so only a prefix tells it which table a text is from."""
    if not task.columns or (prompt := task.prompts.get("seq2seq")) is None:
        return task
    named = replace(prompt, template=f"{literal(task.name)} {prompt.template}")
    return replace(task, prompts={**task.prompts, "seq2seq": named})


def joined(tasks: Sequence[Division]) -> Split:
    """All the training rows. Among several tasks, each row says which it is from."""
    if len(tasks) == 1:
        return tasks[0].training
    examples = [
        replace(row, id=f"{own.task.name} {row.id}", task=own.task.name)
        for own in tasks
        for row in own.training.examples
    ]
    return Split("train", examples, sum(own.training.full_size for own in tasks))


def divide(source: Any, request: Request, table: TableOptions, *, takes_steps: bool) -> Division:
    """The automatic choice and the methods that take no steps hold out rows for themselves."""
    try:
        dataset = open_dataset(source, data_dir=request.data_dir, keep=request.columns, **table)
    except UsageError as error:
        needs_no_labels = catalog.mentions(request.method, "zero-shot") and table.get("classes")
        if not (error.code == "missing_label" and needs_no_labels):
            raise
        return _unlabelled(open_dataset(source, labels=False, **table))
    task, seed = dataset.task, request.data_seed
    training, scored = _training_and_scored(dataset, request, table)
    if request.select_on in ("half", "validation") and not scored:
        raise UsageError(
            "bad_option", f"--select-on {request.select_on} needs validation rows. Give --validation."
        )
    if task.columns:
        dataset.notices += _leaks(training, scored)
    if task.columns and request.columns:  # They are for training, and predictions would keep their text.
        scored = [replace(own, examples=[replace(row, tags=None) for row in own.examples]) for own in scored]
    holdout = None
    wanted = request.select_on == "holdout" or (
        task.has_decisions_to_fit(request.metric) and not request.epsilon
    )
    if wanted and takes_steps and not request.automatic:
        training, holdout = sampling.hold_out(
            task, training, _HOLDOUT_SHARE, seed, name="holdout", at_most=_MOST_HOLDOUT_ROWS
        )
    if request.shots:
        training = sampling.shots(task, training, request.shots, seed)
    if request.limit:
        training = sampling.limit(training, request.limit, seed)
    if request.select_on == "half":
        selection, scored = map(list, zip(*(sampling.halves(split, seed) for split in scored), strict=True))
    else:
        choosing = {"none": [], "holdout": [holdout] if holdout else [], "validation": scored}
        selection = choosing[request.select_on]
    rows = Division(
        task, replace(training, name="train"), holdout, selection, scored, dataset.notices, _address(source)
    )
    if request.epsilon:
        private.check_start(request, rows.training.fingerprint)
        rows.ledger = Ledger.of(dataset.split(_training_name(dataset, request)).examples)
    return rows


def _divide_privately(source: Any, request: Request, table: TableOptions, *, takes_steps: bool) -> Division:
    """Keeps nothing that the training rows themselves revealed: no notice, no range of a number, no path."""
    if table.get("classes"):
        table = {**table, "kind": table.get("kind") or "class"}
    with private.reading_quietly():
        rows = divide(source, request, table, takes_steps=takes_steps)
    if not rows.task.columns:
        return replace(rows, notices=[])
    return replace(rows, task=replace(rows.task, bounds=None), notices=[], address=None)


def _address(source: Any) -> str | None:
    if not isinstance(source, str | os.PathLike) or source == "-":
        return None
    packaged = isinstance(source, str) and (source in EXAMPLES or find_benchmark(source))
    return str(Path(source).resolve()) if not packaged and Path(source).exists() else str(source)


def _leaks(training: Split, scored: list[Split]) -> list[Notice]:
    rows = Counter(tuple(example.fields.values()) for split in scored for example in split.examples)
    repeats = sum(rows.pop(tuple(example.fields.values()), 0) for example in training.examples)
    message = f"{repeats:,} of the scored rows are also training rows, which flatters the score."
    return [Notice("leak", message)] if repeats else []


def _unlabelled(dataset: Dataset) -> Division:
    """Class names are all that `zero-shot` needs, so its table may have no labels."""
    return Division(dataset.task, replace(dataset.splits()[0], name="train"), None, [], [], dataset.notices)


def _training_name(dataset: Dataset, request: Request) -> str:
    if request.train_split in (*dataset.scored, *["test"] * (not dataset.task.columns)):
        raise UsageError(
            "bad_option", f"--train-split {request.train_split} names the scored rows. Choose another."
        )
    if request.train_split:
        return request.train_split
    name = next((name for name in ("train", "all") if name in dataset.readers), None)
    if name is None:
        raise UsageError(
            "no_training_rows",
            f"{dataset.task.name} has no training split. Train on another task, then `evaluate` on this.",
        )
    return name


def _training_and_scored(
    dataset: Dataset, request: Request, table: TableOptions
) -> tuple[Split, list[Split]]:
    task, name = dataset.task, _training_name(dataset, request)
    dataset.split(name)  # One split, where `labelled_splits` would take a family of them.
    (training,) = dataset.labelled_splits(name)
    if task.kind == "class" and len(task.classes) < 2:
        raise UsageError(
            "one_class", f"Every row of {task.name} has the same label, so there is nothing to learn."
        )
    # Rows of the user's choosing must never pass for a benchmark's official split.
    own_name = "validation" if task.columns else "unofficial"
    if isinstance(request.validation, str):
        given = open_dataset(request.validation, data_dir=request.data_dir, like=task, **table)
        if given.task != task:
            raise UsageError("bad_option", f"--validation {request.validation} is another task. Give a file.")
        splits = given.labelled_splits()
        dataset.notices += given.notices
        return training, [replace(split, name=own_name) for split in splits] if len(splits) == 1 else splits
    if request.validation is None and dataset.scored != (name,):
        return training, dataset.labelled_splits()
    if request.validation == 0 or (request.validation is None and (request.automatic or request.epsilon)):
        return training, []
    at_most = None if request.validation else _MOST_VALIDATION_ROWS
    share = request.validation or _VALIDATION_SHARE
    training, held = sampling.hold_out(
        task, training, share, request.data_seed, name=own_name, at_most=at_most
    )
    log.info("Holding out %s rows for validation.", f"{len(held):,}")
    return training, [held]
