"""The public function `evaluate`."""

from pathlib import Path
from typing import Any

from gluetune.api.results import Evaluation
from gluetune.api.signatures import takes
from gluetune.pipeline.evaluate import EvaluateArguments, evaluate_model
from gluetune.pipeline.results import store
from gluetune.recipes.arguments import PathLike, parse
from gluetune.recipes.options import RuntimeOptions
from gluetune.runs.folder import RunFolder


@takes(RuntimeOptions)
def evaluate(
    model: PathLike,
    task: Any,
    *,
    split: str | None = None,
    as_task: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    metric: str | None = None,
    data_seed: int = 0,
    data_dir: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **keywords: Any,
) -> Evaluation:
    """Score a model on labelled rows. Labels are matched by name.

    The rows of a table that the model was trained on are left out of the score.

    Args:
        model: A run, a hub id or a model folder.
        task: A benchmark's name, a file, a folder or a table in memory.
        split: The split to score. By default, validation.
        as_task: Which task of a multi-task run answers, where `task` does not say.
        limit: Score a sample of this many rows.
        by: Also score the rows that have each value of this column.
        metric: The headline metric, in place of the task's usual one.
        data_seed: Seeds the sample.
        data_dir: The folder that holds the benchmarks' files.
        out: Keep the predictions and the score as a run in this folder.
        overwrite: Replace the run in `out`.

    Returns:
        The score, with its 95% interval and the other metrics.
    """
    given = {"split": split, "as_task": as_task, "limit": limit, "by": by, "metric": metric}
    args, table = parse(EvaluateArguments, keywords | given | {"data_seed": data_seed, "data_dir": data_dir})
    folder = None if out is None else RunFolder(Path(out))
    if folder:
        folder.check_free(overwrite=overwrite)
        folder.check_is_not(model)
    record, answered = evaluate_model(model, task, args, table)
    if folder:
        store(folder, record, answered, overwrite=overwrite)
    return Evaluation.of(record, folder)
