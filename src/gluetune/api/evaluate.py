"""The public function `evaluate`."""

from pathlib import Path
from typing import Any

from gluetune.analysis.submitted.suite_scoring import suite_score
from gluetune.api.results import Evaluation
from gluetune.api.signatures import takes
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.messages import Notice, log
from gluetune.pipeline.evaluate import EvaluateArguments, evaluate_plan, plan_evaluation
from gluetune.pipeline.results import store
from gluetune.recipes.arguments import PathLike, parse
from gluetune.recipes.options import ApiOptions, PromptOptions, RuntimeOptions
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Score, Usage
from gluetune.tasks.benchmark import Suite
from gluetune.tasks.catalog import SUITES


@takes(PromptOptions, ApiOptions, RuntimeOptions)
def evaluate(
    model: PathLike,
    task: Any,
    *,
    split: str | None = None,
    as_task: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    metric: str | None = None,
    shots: int = 0,
    seed: int = 0,
    data_seed: int = 0,
    data_dir: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **keywords: Any,
) -> Evaluation:
    """Score a model on labelled rows. Labels are matched by name.

    The rows of a table that the model was trained on are left out of the score.

    Args:
        model: A run, a classifier or a language model: a hub id, a folder or `openai:NAME`.
        task: A benchmark's name, a file, a folder, a table in memory, or the suite `glue` or `superglue`.
        split: The split to score. By default, validation.
        as_task: Which task of a multi-task run answers, where `task` does not say.
        limit: Score a sample of this many rows.
        by: Also score the rows that have each value of this column.
        metric: The headline metric, in place of the task's usual one.
        shots: How many solved training rows a language model sees before each row.
        seed: Seeds the choice of those rows.
        data_seed: Seeds the sample.
        data_dir: The folder that holds the benchmarks' files.
        out: Keep the predictions and the score as a run in this folder. A suite has one in it for each task.
        overwrite: Replace the run in `out`.

    Returns:
        The score, with its 95% interval and the other metrics. A suite's `splits` are its tasks.
    """
    given: dict[str, Any] = {"split": split, "as_task": as_task, "limit": limit, "by": by, "metric": metric}
    given |= {"shots": shots, "seed": seed, "data_seed": data_seed, "data_dir": data_dir}
    args, table = parse(EvaluateArguments, keywords | given)
    folder = None if out is None else RunFolder(Path(out))
    if isinstance(task, str) and task.casefold() in SUITES:
        return _evaluate_suite(model, SUITES[task.casefold()], args, table, folder, overwrite)
    _check_folder(folder, model, overwrite)
    record, answered = evaluate_plan(plan_evaluation(model, task, args, table), args)
    if folder:
        store(folder, record, answered, overwrite=overwrite)
    return Evaluation.of(record, folder)


def _check_folder(folder: RunFolder | None, model: PathLike, overwrite: bool) -> None:
    if folder:
        folder.check_free(overwrite=overwrite)
        folder.check_is_not(model)


def _evaluate_suite(
    model: PathLike,
    suite: Suite,
    args: EvaluateArguments,
    table: TableOptions,
    parent: RunFolder | None,
    overwrite: bool,
) -> Evaluation:
    """Score each task of a suite in turn, once all their rows have been read."""
    of_one_task = {"as_task", "by", "metric", "template", "words", "descriptions"}
    if given := args.model_dump(include=of_one_task, exclude_defaults=True):
        raise UsageError(
            "bad_option", f"{flag(min(given))} fits one task, and {suite.name} is a suite. Drop it."
        )
    if parent and (parent.exists() or parent.path.is_file()):
        raise UsageError(
            "bad_output", f"--out {parent.path} cannot hold a run for each task. Choose another."
        )
    folders = {each.name: parent and RunFolder(parent.path / each.hub_config) for each in suite.benchmarks}
    for folder in folders.values():
        _check_folder(folder, model, overwrite)
    plans = {name: plan_evaluation(model, name, args, table.copy()) for name in folders}
    rows = sum(len(split) for plan in plans.values() for split in plan.splits)
    log.info(f"{suite.name} has {rows:,} rows to answer, in {len(plans)} tasks.")

    scored, by_task, warnings, usages, unparsed = {}, {}, [], [], 0
    for name, folder in folders.items():
        record, answered = evaluate_plan(plans.pop(name), args)  # A plan holds on to its loaded model.
        if folder:
            store(folder, record, answered, overwrite=overwrite)
        assert record.result
        scored[name] = [(split, [each.prediction for each in answers]) for split, answers in answered]
        by_task[name] = Score(**dict(record.result))
        warnings += [Notice(notice.code, f"{name}: {notice.message}") for notice in record.warnings]
        usages += [record.usage] if record.usage else []
        unparsed += record.unparsed
        log.info(f"{name} is scored.")
    totals = {key: sum(getattr(usage, key) for usage in usages) for key in Usage.model_fields}
    return Evaluation(
        **dict(suite_score(suite, scored)),
        task=suite.name,
        split=args.split or "validation",
        splits=by_task,
        run=parent and str(parent.path),
        warnings=warnings,
        unparsed=unparsed,
        usage=Usage(**totals) if usages else None,
    )
