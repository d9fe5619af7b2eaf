from gluetune.data.dataset import Split
from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.task import Example, Prediction
from tests.analysis.report.made_up_runs import write_run


def scored_run(path, name, right, n=None, split="validation", **recorded):
    """A run of a two-class benchmark, right on `right` of `n` rows or of its whole split."""
    task, size = BENCHMARKS[name].task, BENCHMARKS[name].sizes[split]
    rows = range(n or size)
    split = Split(split, [Example(str(row), {}, task.classes[row % 2]) for row in rows], size)
    predictions = [Prediction(task.classes[(row + (row >= right)) % 2]) for row in rows]
    return write_run(path, task, [(split, predictions)], **recorded)
