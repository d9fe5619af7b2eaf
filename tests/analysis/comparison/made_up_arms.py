"""Finished runs of made-up methods."""

from gluetune.pipeline.results import describe_rows, record_scores, store
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Cost, Protocol, Record, Rows
from gluetune.tasks.task import Prediction
from tests.analysis.made_up import benchmark_split, noisy_predictions, task_named

TRAINING = Rows(n=1000, full_size=1000, fingerprint="0123456789abcdef")


def write_run(
    path,
    method="full",
    seed=1,
    *,
    task="glue/rte",
    right=0.7,
    splits=None,
    predicted=None,
    request=None,
    recipe=None,
    protocol=None,
    training=TRAINING,
    metric=None,
    **recorded,
):
    """A run that keeps the share `right` of the gold labels, and guesses the rest."""
    task = task_named(task) if isinstance(task, str) else task
    splits = splits or [benchmark_split(task, 120)]
    draw = 1000 * sum(method.encode()) + seed
    answered = [
        (split, list(map(Prediction, predicted or noisy_predictions(task, split, right, draw))))
        for split in splits
    ]
    usual = {
        "command": "train",
        "request": {"method": method, "seed": seed} | (request or {}),
        "recipe": {"method": method, "model": "maker/small", "seed": seed} | (request or {}) | (recipe or {}),
        "protocol": Protocol(
            **{"trained_rows": training.n, "available_rows": training.full_size} | (protocol or {})
        ),
        "cost": Cost(
            seconds=10 * len(method) + seed, peak_memory_mb=500 + seed, trained_values=10 ** len(method)
        ),
    }
    data = {"train": training} | describe_rows(splits)
    record = Record(status="running", task=task, data=data, **usual | recorded)
    record_scores(record, answered, metric=metric)
    store(RunFolder(path), record, answered, overwrite=True)
    return path


def write_arm(folder, method, seeds=(1, 2, 3), **options):
    task = options.get("task", "glue/rte")
    name = (task if isinstance(task, str) else task.name).replace("/", "-")
    return [write_run(folder / f"{method}-{name}-{seed}", method, seed, **options) for seed in seeds]


def rewrite(path, **changes):
    folder = RunFolder(path)
    folder.write(folder.read().model_copy(update=changes))
