"""Gathering what the page shows, and filling in its templates."""

from gluetune.analysis.pages.templating import fill
from gluetune.analysis.report import charts
from gluetune.analysis.report.classes import Confusion
from gluetune.analysis.report.confidence import Claims
from gluetune.analysis.report.experts import changes
from gluetune.analysis.report.findings import read_findings
from gluetune.analysis.report.history import read_history
from gluetune.analysis.report.rows import read_rows, worst_rows
from gluetune.runs.folder import RunFolder
from gluetune.tasks.metrics import METRICS


def render(folder: RunFolder) -> str:
    """The report of a finished run, from its folder alone."""
    record = folder.read_finished()
    task, rows = record.task, read_rows(folder, record)
    has_classes = task.kind in ("class", "choice", "multilabel")
    metric = METRICS.get(record.result.metric or "") if record.result else None
    row_claims = Claims.about_rows(rows)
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
        changes=changes,
        rows=rows,
        confusion=Confusion(task.classes, rows) if rows and has_classes else None,
        calibration=Claims.about_labels(rows) if task.kind == "multilabel" else row_claims,
        coverage=row_claims,
        errors=worst_rows(rows),
        charts=charts,
    )
