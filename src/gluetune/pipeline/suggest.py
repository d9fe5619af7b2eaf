"""Finding a table's unlabelled rows, and making a review sheet of those that are most worth labelling."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluetune.analysis.active_learning import choose_rows, uncertainty
from gluetune.data.duplicates import text_hashes
from gluetune.data.sources import open_partly_labelled
from gluetune.data.tables.column_roles import NO_LABEL
from gluetune.data.tables.folders import ALL
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.review_sheets import SPLIT, UNCERTAINTY, Line
from gluetune.data.tables.source_rows import SourceRows
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.pipeline.embedding import embed
from gluetune.pipeline.leaks import seen_by
from gluetune.pipeline.opening import open_model
from gluetune.recipes.arguments import PathText, Runtime
from gluetune.recipes.options import Count, Seed
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import NO_ANSWER, Example, Label


class SuggestArguments(Runtime):
    """The validated options of `gluetune.suggest`, which documents them."""

    model: PathText | None = None
    count: Count = 100
    encoder: PathText | None = None
    split: str | None = None
    as_task: str | None = None
    limit: Count = 20_000
    data_seed: Seed = 0


class Choice(NamedTuple):
    """The lines of a sheet, and how many distinct texts have a label and lack one."""

    lines: list[Line]
    labelled: int
    unlabelled: int
    warnings: list[Notice]


def choose(source: Any, args: SuggestArguments, table: TableOptions) -> Choice:
    """Choose the rows to label next. They are varied and, if there is a model, those that it is unsure of."""
    opened = open_model(args.model, args, table, source, args.as_task) if args.model else None
    if opened and opened.table_task is None:
        raise UsageError(
            "not_a_classifier",
            f"{args.model} has no classes of its own. Give a run, such as one of `train --method zero-shot`.",
        )
    task = opened.table_task if opened else None
    split, rows = open_partly_labelled(source, like=task, split=args.split, **table)
    examples = rows.examples()
    labelled, unlabelled = _distinct_rows(rows, examples, args.model)
    if not unlabelled:
        raise _nothing_left(rows, args.model)
    totals, warnings = (len(labelled), len(unlabelled)), list(rows.labels.table.notices)
    if len(unlabelled) > (limit := max(args.limit, args.count)):
        message = (
            f"The rows were chosen from a random sample of {limit:,} of the {len(unlabelled):,} unlabelled "
            "texts; --limit raises it."
        )
        warnings.append(Notice("sampled", message))
    # Each round draws another sample, so that no row is out of reach for good.
    rng = np.random.default_rng([args.data_seed, len(labelled)])
    unlabelled, labelled = (rng.permutation(each)[:limit].tolist() for each in (unlabelled, labelled))

    answers = [NO_ANSWER] * len(unlabelled)
    if opened and task:
        answers = opened.predictor(task)([examples[index] for index in unlabelled]).predictions
    doubts = [uncertainty(task.kind, answer) if task else None for answer in answers]
    vectors, notices = embed([examples[index] for index in unlabelled + labelled], args.encoder, args)
    weights = [1.0 if doubt is None else doubt for doubt in doubts]
    lines = []
    for at in choose_rows(vectors[: len(unlabelled)], vectors[len(unlabelled) :], args.count, weights):
        remarks = {UNCERTAINTY: _rounded(doubts[at]), **({} if split == ALL else {SPLIT: split})}
        lines.append(rows.line(unlabelled[at], _rounded(answers[at].prediction), remarks))
    return Choice(lines, *totals, warnings + notices)


def _distinct_rows(
    rows: SourceRows, examples: Sequence[Example], model: str | None
) -> tuple[list[int], list[int]]:
    """Return the indices of the labelled rows and of the unlabelled ones, with one row for each text.

    A text counts as labelled if any copy of it is, or if the model has learned it from another table. One
    that a sheet has dropped is in neither list.
    """
    is_learned = np.zeros(len(examples), bool)
    if model and _learned_from_people(model):
        is_learned = seen_by(model).has_learned(examples)
    labelled, unlabelled, dropped = dict[int, int](), dict[int, int](), set()
    for index, key in enumerate(text_hashes(examples).tolist()):
        if examples[index].is_blank or rows.is_dropped(index):
            dropped.add(key)
        else:
            (labelled if rows.is_answered(index) or is_learned[index] else unlabelled).setdefault(key, index)
    fresh = [index for key, index in unlabelled.items() if key not in labelled and key not in dropped]
    return list(labelled.values()), fresh


def _learned_from_people(model: str) -> bool:
    """Return whether a model is a run whose rows had true labels, as opposed to none or a teacher's."""
    folder = RunFolder(Path(model))
    protocol = folder.read().protocol if folder.is_run() else None
    return protocol is not None and protocol.trained_rows > 0 and not protocol.labelled_by


def _nothing_left(rows: SourceRows, model: str | None) -> UsageError:
    message = f"Every text of {rows.labels.table.name} has a label"
    message += f", or {os.fspath(model)} has learned it." if model else "."
    if rows.labels.columns:
        message += (
            f" If {rows.labels.name!r} does not hold the labels, give --label {NO_LABEL}. If one of its "
            "values means that a row has no label yet, name it with --skip-label."
        )
    return UsageError("no_unlabelled_rows", f"{message} To find wrong labels, use `gluetune check`.")


def _rounded(value: Label | None) -> Label | None:
    return float(f"{value:.4g}") if isinstance(value, float) else value
