"""Which rows a run trains on, selects on and is scored on."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from gluetune.data import sampling
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice, log
from gluetune.recipes.request import Request
from gluetune.tasks.task import Task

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

    @property
    def splits(self) -> list[Split]:
        return [self.training, *filter(None, [self.holdout]), *self.scored]


def divide(source: Any, request: Request, table: TableOptions, *, takes_steps: bool) -> Division:
    """The automatic choice and the methods that take no steps hold out rows for themselves."""
    try:
        dataset = open_dataset(source, data_dir=request.data_dir, **table)
    except UsageError as error:
        if not (error.code == "missing_label" and request.method == "zero-shot" and table.get("classes")):
            raise
        return _unlabelled(open_dataset(source, labels=False, **table))
    task, seed = dataset.task, request.data_seed
    training, scored = _training_and_scored(dataset, request, table)
    if request.select_on == "validation" and not scored:
        raise UsageError("bad_option", "--select-on validation needs validation rows, and --validation is 0.")
    if task.columns:
        dataset.notices += _leaks(training, scored)
    holdout = None
    wanted = request.select_on == "holdout" or task.has_decisions_to_fit(request.metric)
    if wanted and takes_steps and not request.automatic:
        training, holdout = sampling.hold_out(
            task, training, _HOLDOUT_SHARE, seed, name="holdout", at_most=_MOST_HOLDOUT_ROWS
        )
    if request.shots:
        training = sampling.shots(task, training, request.shots, seed)
    if request.limit:
        training = sampling.limit(training, request.limit, seed)
    selection = {"none": [], "holdout": [holdout] if holdout else [], "validation": scored}[request.select_on]
    return Division(task, replace(training, name="train"), holdout, selection, scored, dataset.notices)


def _leaks(training: Split, scored: list[Split]) -> list[Notice]:
    rows = Counter(tuple(example.fields.values()) for split in scored for example in split.examples)
    repeats = sum(rows.pop(tuple(example.fields.values()), 0) for example in training.examples)
    message = f"{repeats:,} of the scored rows are also training rows, which flatters the score."
    return [Notice("leak", message)] if repeats else []


def _unlabelled(dataset: Dataset) -> Division:
    """Class names are all that `zero-shot` needs, so its table may have no labels."""
    return Division(dataset.task, replace(dataset.splits()[0], name="train"), None, [], [], dataset.notices)


def _training_and_scored(
    dataset: Dataset, request: Request, table: TableOptions
) -> tuple[Split, list[Split]]:
    task = dataset.task
    name = next((name for name in ("train", "all") if name in dataset.readers), None)
    if name is None:
        raise UsageError(
            "no_training_rows",
            f"{task.name} has no training split. Train on another task, then `evaluate` on this.",
        )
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
    if request.validation == 0 or (request.validation is None and request.automatic):
        return training, []
    at_most = None if request.validation else _MOST_VALIDATION_ROWS
    share = request.validation or _VALIDATION_SHARE
    training, held = sampling.hold_out(
        task, training, share, request.data_seed, name=own_name, at_most=at_most
    )
    log.info("Holding out %s rows for validation.", f"{len(held):,}")
    return training, [held]
