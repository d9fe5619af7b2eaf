"""Splitting each task's rows into those that a run trains on, selects a checkpoint on, and is scored on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gluetune.data import sampling
from gluetune.data.dataset import Dataset, Split
from gluetune.data.sources import EXAMPLES, open_dataset
from gluetune.data.tables.classes import fixed_by_options
from gluetune.data.tables.corrections import sharing_corrections
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import Notice, log, silenced
from gluetune.methods import compose
from gluetune.pipeline import handoff, privacy
from gluetune.pipeline.leaks import (
    benchmark_warnings,
    leak_warnings,
    seen_by,
    upstream_models,
    without_learned_rows,
)
from gluetune.privacy.ledger import Ledger
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import slug
from gluetune.runs.record import SPLIT_VERSION
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import headline_metrics
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import literal

_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.2, 5000
_HOLDOUT_SHARE, _MOST_HOLDOUT_ROWS = 0.1, 1000


@dataclass
class TaskSplits:
    """One task's rows, divided by what a run uses them for."""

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
    #: The privacy ledger of the training rows, if they are private.
    ledger: Ledger | None = None
    #: The scored splits as they were read, if leaked rows have since been left out of `scored`.
    scored_with_leaks: list[Split] | None = None
    #: The teacher that made the labels, if the rows had none.
    labelled_by: str | None = None
    #: The files of the review sheets that corrected the training table.
    corrections: list[str] = field(default_factory=list)
    #: Cut from the training rows, to choose the confidence threshold of `--target-accuracy`. Never learned.
    threshold_rows: Split | None = None
    #: Whether the scored rows were cut from the training rows, and not given beside them.
    scores_training_rows: bool = False
    #: Under `--refit`, the splits from before the held-out rows were put back among the training rows.
    before_refit: "TaskSplits | None" = None

    @property
    def scored_from_training(self) -> list[Split]:
        """The scored splits, as they were read, if they were cut from the training rows."""
        return (self.scored_with_leaks or self.scored) if self.scores_training_rows else []

    @property
    def estimated_on(self) -> list[Split]:
        """The splits, as they were read, that `--refit` learns although they give the score."""
        return self.before_refit.scored_from_training if self.before_refit else []

    @property
    def as_read(self) -> list[Split]:
        """Every split as it was read, training rows first, before any leaked rows were left out."""
        held = filter(None, [self.holdout, self.threshold_rows])
        return [self.training, *held, *(self.scored_with_leaks or self.scored)]

    @property
    def held_out_rows(self) -> int:
        """How many rows were cut from the training rows for any other use."""
        return sum(map(len, filter(None, [self.holdout, self.threshold_rows, *self.scored_from_training])))

    @property
    def predicted(self) -> list[Split]:
        """The splits that the finished model predicts, for which a time limit must leave room."""
        return [*self.scored, *filter(None, [self.threshold_rows])]

    @property
    def leak(self) -> int:
        """How many rows were left out of the score, because the model learns them."""
        if self.before_refit:
            return self.before_refit.leak
        return sum(map(len, self.scored_with_leaks or self.scored)) - sum(map(len, self.scored))

    @property
    def validation_rows(self) -> list[Example]:
        """The rows that are scored, or choose a checkpoint or a threshold. They may set the confidences."""
        return [row for split in (*self.predicted, *self.selection) for row in split.examples]

    @property
    def learned(self) -> list[Example]:
        """The rows whose labels the model is fitted to."""
        return [*self.training.examples, *(self.holdout.examples if self.holdout else ())]


def split_tasks(
    sources: Sequence[Any],
    args: TrainArguments,
    table: TableOptions,
    *,
    takes_steps: bool,
    split_version: int = SPLIT_VERSION,
) -> list[TaskSplits]:
    """Read and split each task, and leave leaked rows out of its score.

    Among several tasks, the options for tables apply to each table and to no benchmark.
    """
    several = len(sources) > 1
    if several and isinstance(args.validation, str):
        raise UsageError(
            "bad_option", "--validation FILE fits one task. Give each task as a folder of splits."
        )
    tasks: list[TaskSplits] = []
    with sharing_corrections(table) as table:
        for source in sources:
            options: TableOptions = (
                {} if several and isinstance(source, str) and find_benchmark(source) else table
            )
            split = _split_privately if args.epsilon else split_task
            rows = split(source, args, options, takes_steps=takes_steps, split_version=split_version)
            headline_metrics(rows.task, args.metric)
            if slug(rows.task.name) in (slug(other.task.name) for other in tasks):
                raise UsageError(
                    "same_task", f"Two of the tasks are called {rows.task.name}. Rename or drop one."
                )
            tasks.append(replace(rows, task=_with_prefix(rows.task)) if several else rows)
    return [without_leaks(_with_new_threshold_rows(rows, tasks, args), tasks, args) for rows in tasks]


def _with_new_threshold_rows(
    rows: TaskSplits, tasks: Sequence[TaskSplits], args: TrainArguments
) -> TaskSplits:
    """Keep for the confidence threshold only rows that nothing else uses, in this run or upstream."""
    if not (rows.threshold_rows and args.target_accuracy):
        return rows
    used = [SeenRows.of(other.task, other.learned) for other in tasks if other is not rows]
    scored = [row for split in (*rows.scored, *rows.selection) for row in split.examples]
    seen = SeenRows.union([*map(seen_by, upstream_models(args)), *used, SeenRows.of(rows.task, scored)])
    new = handoff.only_new_rows(rows.threshold_rows, seen, args.target_accuracy)
    return replace(rows, threshold_rows=new)


def without_leaks(rows: TaskSplits, tasks: Sequence[TaskSplits], args: TrainArguments) -> TaskSplits:
    """Leave out of a task's score the rows that the run or any upstream run learns.

    A benchmark's own rows are scored whole, as everyone else scores them.
    """
    if not rows.scored:
        return rows
    if not (rows.task.columns or isinstance(args.validation, str)):
        texts = SeenRows(pretrained=SeenRows.union(map(seen_by, upstream_models(args))).pretrained)
        return replace(rows, notices=rows.notices + benchmark_warnings(rows.scored, texts))
    trained = tasks if compose.reads_training_rows(args) and not args.epsilon else ()
    seen = SeenRows.union(
        [*map(seen_by, upstream_models(args)), *(SeenRows.of(task.task, task.learned) for task in trained)]
    )
    scored, selection = (
        list(filter(len, (without_learned_rows(split, seen) for split in splits)))
        for splits in (rows.scored, rows.selection)
    )
    if args.select_on == "holdout":
        selection = rows.selection
    if rows.selection and not selection:
        raise UsageError(
            "leak",
            f"Every validation row of {rows.task.name} is also a training row, so --select-on has no rows to "
            "choose by. Give other rows with --validation.",
        )
    kept = replace(rows, scored=scored, selection=selection, scored_with_leaks=rows.scored)
    return replace(kept, notices=rows.notices + leak_warnings(kept.leak, sum(map(len, scored)), seen))


def with_label_range(task: Task, args: TrainArguments) -> Task:
    """Return `task` with the range that `--label-range` declares in place of the one that its rows have."""
    if args.label_range is None:
        return task
    if task.kind != "number" or not task.columns:
        raise UsageError(
            "bad_option",
            f"--label-range is for a table whose labels are numbers to predict, which {task.name} is not. "
            "Drop it, or give --kind number.",
        )
    return replace(task, bounds=args.label_range)


def _check_labels_are_in_range(training: Split, args: TrainArguments) -> None:
    """Refuse a `--label-range` that most labels lie outside, since it must be in another unit."""
    if args.label_range is None:
        return
    low, high = args.label_range
    inside = sum(isinstance(row.label, int | float) and low <= row.label <= high for row in training.examples)
    if 2 * inside < len(training):
        raise UsageError(
            "bad_option",
            f"Most labels lie outside --label-range {low:g},{high:g}. Give the range in the labels' unit.",
        )


def _with_prefix(task: Task) -> Task:
    """Put a table's name before its texts, which is how T5 tells the tasks of a multi-task run apart."""
    if not task.columns or (prompt := task.prompts.get("seq2seq")) is None:
        return task
    named = replace(prompt, template=f"{literal(task.name)} {prompt.template}")
    return replace(task, prompts={**task.prompts, "seq2seq": named})


def training_rows(tasks: Sequence[TaskSplits]) -> Split:
    """Return the training rows of all the tasks as one split. Among several tasks, each row names its own."""
    if len(tasks) == 1:
        return tasks[0].training
    examples = [
        replace(row, id=f"{rows.task.name} {row.id}", task=rows.task.name)
        for rows in tasks
        for row in rows.training.examples
    ]
    return Split("train", examples, sum(rows.training.full_size for rows in tasks))


def split_task(
    source: Any,
    args: TrainArguments,
    table: TableOptions,
    *,
    takes_steps: bool,
    split_version: int = SPLIT_VERSION,
) -> TaskSplits:
    """Read one task, and split it into training, held-out, selection and scored rows.

    No holdout is cut for the automatic choice or for a method that takes no steps, which cut their own.
    """
    try:
        opened = source if isinstance(source, Dataset) else None
        dataset = opened or open_dataset(source, data_dir=args.data_dir, keep=args.columns, **table)
    except UsageError as error:
        needs_no_labels = not compose.reads_training_rows(args) and table.get("classes")
        if args.target_accuracy or not (error.code == "missing_label" and needs_no_labels):
            raise
        return _unlabelled(open_dataset(source, labels=False, **table))
    task, seed = with_label_range(dataset.task, args), args.data_seed
    training, scored = _training_and_scored(dataset, args, table, split_version)
    if args.epsilon and (task.columns or isinstance(args.validation, str)):
        privacy.check_validation(task, training, scored)
    _check_labels_are_in_range(training, args)
    if args.select_on in ("half", "validation") and not scored:
        raise UsageError(
            "bad_option", f"--select-on {args.select_on} needs validation rows. Give --validation."
        )
    if args.eval_every and not (scored or args.early_stopping):
        raise UsageError("bad_option", "--eval-every needs validation rows. Give --validation.")
    if task.columns and args.columns:  # They are for training, and predictions would keep their text.
        scored = [
            replace(split, examples=[replace(row, tags=None) for row in split.examples]) for split in scored
        ]
    holdout = threshold_rows = None
    if args.target_accuracy:
        training, threshold_rows = handoff.keep_back(task, training, args.target_accuracy, seed)
    wanted = args.select_on == "holdout" or (task.has_decisions_to_fit(args.metric) and not args.epsilon)
    if wanted and takes_steps and not args.automatic:
        training, holdout = sampling.hold_out(
            task,
            training,
            _HOLDOUT_SHARE,
            seed,
            name="holdout",
            at_most=_MOST_HOLDOUT_ROWS,
            join_near_copies=split_version > 1,
        )
    if args.shots:
        training = sampling.shots(task, training, args.shots, seed)
    if args.limit:
        training = sampling.limit(training, args.limit, seed)
        if split_version > 1 and not compose.reads_training_rows(args):  # Scoring is all that it does.
            scored = [sampling.limit(split, args.limit, seed, whole_groups=True) for split in scored]
    if args.select_on == "half":
        selection, scored = map(list, zip(*(sampling.halves(split, seed) for split in scored), strict=True))
    else:
        choosing = {"none": [], "holdout": [holdout] if holdout else [], "validation": scored}
        selection = choosing[args.select_on]
    rows = TaskSplits(
        task, replace(training, name="train"), holdout, selection, scored, dataset.notices, address_of(source)
    )
    rows.corrections = dataset.corrections
    rows.threshold_rows = threshold_rows
    rows.scores_training_rows = not _has_scored_rows(dataset, args)
    if args.epsilon:
        privacy.check_upstream(args, task, rows.training)
        rows.ledger = Ledger.of(dataset.split(_training_name(dataset, args)).examples)
    return rows


def _split_privately(
    source: Any, args: TrainArguments, table: TableOptions, *, takes_steps: bool, split_version: int
) -> TaskSplits:
    """Split a task, keeping nothing that reading the private rows revealed, such as the labels' range."""
    table = fixed_by_options(table)
    with silenced():  # What a reader says of a table, such as the labels that it found, comes from the rows.
        rows = split_task(source, args, table, takes_steps=takes_steps, split_version=split_version)
    rows.notices = []
    if not rows.task.columns:
        return rows
    if split_version > 1:
        privacy.check_label_range(rows.task, args)
    reading = rows.task.reading and replace(rows.task.reading, numbering={})
    task = replace(rows.task, bounds=args.label_range, reading=reading)
    return replace(rows, task=task)


def address_of(source: Any) -> str | None:
    """Return a name or path at which the rows can be read again, or None for rows from memory or a pipe."""
    if not isinstance(source, str | os.PathLike) or source == "-":
        return None
    packaged = isinstance(source, str) and (source in EXAMPLES or find_benchmark(source))
    return str(Path(source).resolve()) if not packaged and Path(source).exists() else str(source)


def _unlabelled(dataset: Dataset) -> TaskSplits:
    """Return a table with no labels as training rows, since a zero-shot method needs only class names."""
    return TaskSplits(dataset.task, replace(dataset.splits()[0], name="train"), None, [], [], dataset.notices)


def _training_name(dataset: Dataset, args: TrainArguments) -> str:
    """Return the name of the split to train on. Refuse one that is also scored."""
    if args.train_split in (*dataset.scored, *["test"] * (not dataset.task.columns)):
        raise UsageError(
            "bad_option", f"--train-split {args.train_split} names the scored rows. Choose another."
        )
    if args.train_split:
        return args.train_split
    name = next((name for name in ("train", "all") if name in dataset.readers), None)
    if name is None:
        raise UsageError(
            "no_training_rows",
            f"{dataset.task.name} has no training split. Train on another task, then `evaluate` on this.",
        )
    return name


def _has_scored_rows(dataset: Dataset, args: TrainArguments) -> bool:
    """Return whether the rows to score on were given, in a file or as a split of the task."""
    has_own = args.validation is None and dataset.scored != (_training_name(dataset, args),)
    return has_own or isinstance(args.validation, str)


def _training_and_scored(
    dataset: Dataset, args: TrainArguments, table: TableOptions, split_version: int
) -> tuple[Split, list[Split]]:
    """Return the training and scored splits: `--validation`, else the task's own, else held-out rows."""
    task, name = dataset.task, _training_name(dataset, args)
    dataset.split(name)  # One split, where `labelled_splits` would take a family of them.
    (training,) = dataset.labelled_splits(name)
    if task.kind == "class" and len(task.classes) < 2:
        raise UsageError(
            "one_class", f"Every row of {task.name} has the same label, so there is nothing to learn."
        )
    # Rows of the user's choosing must never pass for a benchmark's official split.
    held_name = "validation" if task.columns else "unofficial"
    if isinstance(args.validation, str):
        given = open_dataset(args.validation, data_dir=args.data_dir, like=task, **table)
        if given.task != task:
            raise UsageError("bad_option", f"--validation {args.validation} is another task. Give a file.")
        splits = given.labelled_splits()
        dataset.notices += given.notices
        return training, [replace(split, name=held_name) for split in splits] if len(splits) == 1 else splits
    if _has_scored_rows(dataset, args):
        return training, dataset.labelled_splits()
    if args.validation == 0 or (args.validation is None and (args.automatic or args.epsilon)):
        return training, []
    at_most = None if args.validation else _MOST_VALIDATION_ROWS
    share = args.validation or _VALIDATION_SHARE
    seed = args.data_seed
    if not task.columns or split_version == 1:
        training, held = sampling.hold_out(
            task, training, share, seed, name=held_name, at_most=at_most, join_near_copies=False
        )
    elif args.epsilon:
        training, held = sampling.hold_out_privately(task, training, share, seed)
    else:
        training, held = sampling.hold_out_by_hash(task, training, share, seed, at_most=at_most)
    log.info("Holding out %s rows for validation.", f"{len(held):,}")
    return training, [held]
