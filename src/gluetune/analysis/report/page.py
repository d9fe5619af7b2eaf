"""Collects what the report shows, and renders its templates."""

from gluetune.analysis.pages.rendering import fill
from gluetune.analysis.report import charts
from gluetune.analysis.report.calibration import Calibration
from gluetune.analysis.report.confusion import ConfusionMatrix
from gluetune.analysis.report.history import expert_changes, read_findings, read_history
from gluetune.analysis.report.rows import read_rows, worst_rows
from gluetune.runs.folder import RunFolder
from gluetune.tasks.metrics import METRICS


def render(folder: RunFolder) -> str:
    """Return the HTML report of a finished run, which needs only the run's folder."""
    record = folder.read_finished()
    task, rows = record.task, read_rows(folder, record)
    has_classes = task.kind in ("class", "choice", "multilabel")
    metric = METRICS.get(record.result.metric or "") if record.result else None
    row_calibration = Calibration.of_rows(rows)
    return fill(
        __package__,
        "page.html",
        name=folder.path.resolve().name,
        record=record,
        task=task,
        result=record.result,
        protocol=record.protocol,
        lower_is_better=metric is not None and not metric.higher_is_better,
        history=read_history(folder, record),
        findings=read_findings(folder, record),
        expert_changes=expert_changes,
        rows=rows,
        confusion=ConfusionMatrix(task.classes, rows) if rows and has_classes else None,
        calibration=Calibration.of_labels(rows) if task.kind == "multilabel" else row_calibration,
        coverage=row_calibration,
        errors=worst_rows(rows),
        charts=charts,
    )
