"""The findings of a run's pieces that the page can show."""

from pydantic import BaseModel, ValidationError

from gluetune.analysis.report.experts import Survey
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Record


class Findings(BaseModel):
    source_weights: dict[str, float] = {}
    #: By layer.
    experts: dict[str, Survey] = {}


def read_findings(folder: RunFolder, record: Record) -> Findings:
    try:
        return Findings.model_validate(record.findings)
    except ValidationError as error:
        raise damaged(folder.record_file, f"its findings.{error.errors()[0]['loc'][0]} is wrong") from error
