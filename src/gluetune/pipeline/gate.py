"""Running an old model and a new one on the labelled rows that neither has learned, for `compare --on`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge

from gluetune.analysis.comparison.arms import folder_name
from gluetune.analysis.comparison.gate import compare_answers
from gluetune.analysis.comparison.results import Comparison
from gluetune.data.dataset import Dataset
from gluetune.data.sources import open_dataset
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.values import label_key, words_key
from gluetune.errors import UsageError
from gluetune.exporting.manifest import is_export
from gluetune.messages import Notice, first_few, log
from gluetune.pipeline.evaluate import unparsed
from gluetune.pipeline.leaks import benchmark_warnings, excluded_rows, seen_by, unchecked_rows
from gluetune.pipeline.opening import open_model
from gluetune.pipeline.predictor import OpenModel
from gluetune.pipeline.results import truncation
from gluetune.recipes.arguments import Runtime
from gluetune.runs.seen_rows import SeenRows
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.metrics import fitting_metrics, headline_metrics
from gluetune.tasks.task import NO_ANSWER, Example, Label, Reading, Task


class GateArguments(Runtime):
    """The validated options of `gluetune.compare` with `on`, which documents them."""

    no_worse_than: Annotated[float, Ge(0)] | None = None
    metric: str | None = None
    split: str | None = None
    as_task: str | None = None
    data_dir: Path | None = None


def run_gate(models: Sequence[str], rows: Any, args: GateArguments, table: TableOptions) -> Comparison:
    """Compare the answers of two `models`, the old one and then the new, to `rows`."""
    for path in map(Path, models):
        # A misspelt run would otherwise be looked up on the hub.
        if not path.exists() and path.parent.parts and path.parent.is_dir():
            raise UsageError("unknown_run", f"{path} does not exist. Give the folder of a finished run.")
    arms, notices = _names(models)
    # A `--base-model` may be meant for only one of the two.
    shared = bool(args.base_model)
    if shared and (args.quantize or args.revision):
        raise UsageError("bad_option", "With --base-model, --on takes no --quantize or --revision.")
    sources = [
        open_model(model, args, table.copy(), rows, args.as_task, among_others=shared) for model in models
    ]
    seen_by_each = list(map(seen_by, models))
    seen = SeenRows.union(seen_by_each)
    if isinstance(rows, str) and find_benchmark(rows):
        datasets = [open_dataset(rows, data_dir=args.data_dir, **table)] * 2
        asked, leaked = [datasets[0].task] * 2, set()
        notices += benchmark_warnings(datasets[0].labelled_splits(args.split), seen)
        readings = [_by_id(dataset, args.split) for dataset in datasets]
    else:
        datasets = _read_for_both(rows, [source.table_task for source in sources], arms, table)
        asked = [source.table_task or data.task for source, data in zip(sources, datasets, strict=True)]
        notices += _unshared_classes(asked, arms)
        readings = [_by_id(dataset, args.split) for dataset in datasets]
        leaked = {key for reading in readings for key in _learned(reading, seen)}
        left = len((readings[0].keys() & readings[1].keys()) - leaked)
        notices += excluded_rows(len(leaked), left, seen, model="one of the two models")
        for arm, model, own in zip(arms, models, seen_by_each, strict=True):
            notices += unchecked_rows(own, arm, is_export=is_export(Path(model)))
    task = datasets[1].task
    if isinstance(rows, str | os.PathLike) and not find_benchmark(str(rows)):
        task = replace(task, name=Path(rows).name)
    ids = [key for key in readings[1] if key in readings[0] and key not in leaked]
    if not ids:
        raise UsageError(
            "leak",
            f"{arms[0]} or {arms[1]} was trained on each of these {len(leaked):,} rows, or on a near-copy of "
            "it, so a score would say nothing of new text. Give rows that neither has seen.",
        )
    metric = args.metric or _shared_metric(task, sources, notices)
    headline_metrics(task, metric)

    predictions = []
    for arm, own_task, reading in zip(arms, asked, readings, strict=True):
        log.info(f"{arm} is answering {len(ids):,} rows.")
        # A source holds on to its loaded model, and the two need not fit in memory together.
        labels, withheld, warnings = _answers(sources.pop(0), own_task, [reading[key] for key in ids])
        if not sources and args.no_worse_than is not None and withheld == len(ids):
            raise UsageError(
                "withheld_answers",
                f"The confidence threshold of {arm} withholds its answer to each of these {len(ids):,} rows, "
                "so it is not fit to release. Train it with a lower --target-accuracy, or export it with a "
                "lower --min-confidence.",
            )
        predictions.append(_respelled(labels, own_task, task))
        notices += [Notice(each.code, f"{arm}: {each.message}") for each in warnings]
    comparison = compare_answers(
        task,
        [readings[1][key] for key in ids],
        predictions,
        arms=arms,
        folders=models,
        split="+".join(split.name for split in datasets[1].splits(args.split)),
        metric=metric,
        margin=args.no_worse_than,
        leak=len(leaked),
    )
    comparison.warnings[:0] = dict.fromkeys([*datasets[1].notices, *datasets[0].notices, *notices])
    return comparison


def _names(models: Sequence[str]) -> tuple[list[str], list[Notice]]:
    """Name the models after their folders. A link keeps its own name, which may be `production`."""
    paths = [Path(os.path.normpath(Path(model).absolute())) for model in models]
    old, new = (
        folder_name(path, paths) if path.exists() else model
        for path, model in zip(paths, models, strict=True)
    )
    if paths[0].resolve() != paths[1].resolve():
        return [old, new], []
    notice = Notice("same_model", f"{models[0]} and {models[1]} are the same model.")
    return [old, new] if old != new else [f"{old} (old)", f"{new} (new)"], [notice]


def _read_for_both(
    rows: Any, learned: Sequence[Task | None], arms: Sequence[str], table: TableOptions
) -> list[Dataset]:
    """Read a table for each model, with the same labels and ids, but with its own text columns."""
    old, new = learned[0] or learned[1], learned[1] or learned[0]
    if not (old and new):
        return [open_dataset(rows, **table)] * 2
    if old.kind != new.kind:
        raise UsageError(
            "wrong_task",
            f"{arms[0]} answers with kind {old.kind} and {arms[1]} with kind {new.kind}, so no labels can "
            "score both. Give two models of the same task.",
        )
    both = _joined_task(old, new)
    for_new = open_dataset(rows, like=both, allow_unknown=True, **table)
    old_texts, new_texts = ({name: task.columns.get(name) for name in task.fields} for task in (old, new))
    if old_texts == new_texts:
        return [for_new, for_new]
    columns = {role: found for role, found in new.columns.items() if role not in new_texts}
    columns |= {name: found for name, found in old_texts.items() if found}
    as_old = replace(both, fields=old.fields, inputs=old.inputs, columns=columns)
    return [open_dataset(rows, like=as_old, allow_unknown=True, **table), for_new]


def _joined_task(old: Task, new: Task) -> Task:
    """Return the new model's task with the classes of both, and the ways of reading labels that suit both."""
    spelling = _spelling(old, new)
    classes = tuple(dict.fromkeys([*new.classes, *spelling.values()]))
    # The default is the rarer class, which may have changed. The old model's scores are the ones to keep up.
    positive = spelling.get(old.positive_class or "") if len(classes) == 2 else None
    task = replace(new, classes=classes, positive=positive)
    if not (old.reading and new.reading):
        return task
    before = {number: spelling.get(name, name) for number, name in old.reading.numbering.items()}
    numbering = before | dict(new.reading.numbering)
    # A number that stood for different classes is left unknown, and the reader then asks for --classes.
    agreed = numbering if before.items() <= numbering.items() else {}
    known = set(map(label_key, classes))
    skipped = dict.fromkeys([*new.reading.skipped_labels, *old.reading.skipped_labels])
    unscored = tuple(label for label in skipped if label_key(label) not in known)
    return replace(task, reading=Reading(agreed, unscored, new.reading.separator))


def _spelling(task: Task, other: Task) -> dict[str, str]:
    """Map each class of `task` to that of `other` that has its name, however spelt, or else to itself."""
    by_key = {key(name): name for key in (words_key, label_key) for name in other.classes}
    found = {name: by_key.get(label_key(name)) or by_key.get(words_key(name), name) for name in task.classes}
    return {name: name if name in other.classes else match for name, match in found.items()}


def _respelled(labels: Sequence[Label], task: Task, other: Task) -> list[Label]:
    """Return labels of `task` as `other` spells them."""
    spelling = _spelling(task, other)

    def respell(label: Label) -> Label:
        if isinstance(label, tuple):
            return tuple(spelling.get(name, name) for name in label)
        return spelling.get(label, label) if isinstance(label, str) else label

    return list(map(respell, labels))


def _unshared_classes(tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Notice]:
    """Warn of the classes that only one of the two models knows."""
    for ours, theirs in ((0, 1), (1, 0)):
        spelled = _spelling(tasks[ours], tasks[theirs]).values()
        if only := [repr(name) for name in spelled if name not in tasks[theirs].classes]:
            yield Notice(
                "unshared_class",
                f"Only {arms[ours]} knows {first_few(only)}, so {arms[theirs]} gets any such rows wrong. "
                "--skip-label leaves them out.",
            )


def _by_id(dataset: Dataset, split: str | None) -> dict[str, Example]:
    """Return the labelled rows by id. Several splits are pooled, with their names in the ids and groups."""
    splits = dataset.labelled_splits(split)
    rows = splits[0].examples
    if len(splits) > 1:
        rows = [
            replace(row, id=f"{each.name}/{row.id}", group=row.group and f"{each.name}/{row.group}")
            for each in splits
            for row in each.examples
        ]
    return {row.id: row for row in rows}


def _learned(rows: dict[str, Example], seen: SeenRows) -> list[str]:
    """Return the ids of the rows that either model has learned."""
    found = seen.has_learned(list(rows.values()))
    return [key for key, is_learned in zip(rows, found, strict=True) if is_learned]


def _shared_metric(task: Task, sources: Sequence[OpenModel], notices: list[Notice]) -> str | None:
    """Return the metric that both models were trained for, or else None, with a warning if there was one."""
    old, new = (source.metric for source in sources)
    if old == new and old in (None, *(metric.name for metric in fitting_metrics(task))):
        return old
    if any(name and (name,) != task.metrics for name in (old, new)):
        message = (
            "The two models were not trained for one metric that suits them both. Without --metric, they are "
            f"compared by {' and '.join(task.metrics)}."
        )
        notices.append(Notice("metrics_differ", message))
    return None


def _answers(source: OpenModel, task: Task, rows: Sequence[Example]) -> tuple[list[Label], int, list[Notice]]:
    """Load a model. Return its best answer to each row, how many of them it would withhold, and warnings."""
    predictor = source.predictor(task)
    inferred = predictor(rows)
    labels = [(unparsed(task) if each == NO_ANSWER else each).prediction for each in inferred.predictions]
    warnings = truncation(inferred.cut, "rows", predictor.recipe.max_length) + predictor.notices()
    if withheld := sum(map(source.threshold.withholds, inferred.predictions)):
        message = (
            f"Its confidence threshold would withhold {withheld:,} of these {len(rows):,} answers. They "
            "count here all the same."
        )
        warnings += source.threshold.notices() or [Notice("withheld_answers", message)]
    return labels, withheld, warnings
