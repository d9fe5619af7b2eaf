"""The run or export that a server answers with."""

from collections.abc import Sequence
from pathlib import Path

from gluetune.errors import UsageError
from gluetune.exporting.manifest import is_export, read_manifest
from gluetune.messages import silenced
from gluetune.pipeline.opening import open_model
from gluetune.progress import reporting_to
from gluetune.recipes.arguments import Runtime
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Example, Prediction

#: A row's texts, one for each of the task's fields.
Row = Sequence[str]


class ServedModel:
    """A loaded model with its confidence threshold. Calling it answers a batch of rows."""

    def __init__(
        self, path: Path, runtime: Runtime, as_task: str | None = None, min_confidence: float | None = None
    ) -> None:
        _check_is_trained(path)
        opened = open_model(path, runtime, {}, as_task=as_task)
        assert opened.table_task
        self.name, self.task = path.resolve().name, opened.table_task
        if self.task.kind in ("choice", "entity") or any("|marked}" in each for each in self.task.inputs):
            raise UsageError(
                "cannot_serve",
                f"A row of {self.task.name} has choices or marked words besides its texts, and a request "
                "holds only texts. Use `gluetune predict`.",
            )
        self.threshold = opened.threshold.unless_given(min_confidence, self.task)
        self._predictor = opened.predictor(self.task)
        # The first call is slow, and a model that cannot answer should fail before any client waits for it.
        self([["A first text."] * len(self.task.fields)])

    def __call__(self, rows: Sequence[Row]) -> list[Prediction]:
        examples = [Example("", dict(zip(self.task.fields, row, strict=True))) for row in rows]
        with reporting_to(), silenced():  # A backbone's message could quote a text.
            answers = self._predictor.unless_blank(examples).predictions
        return list(map(self.threshold.applied, answers))


def _check_is_trained(path: Path) -> None:
    """Refuse all but a trained run or an export, so that no text is ever sent on to an API."""
    if (folder := RunFolder(path)).is_run():
        folder.read_trained()
    elif not is_export(path):
        raise UsageError(
            "unknown_run",
            f"{path} is neither a run nor an export. Give a folder that `gluetune train` or "
            "`gluetune export` wrote.",
        )
    elif read_manifest(path).export == "peft":
        raise UsageError(
            "cannot_serve", f"{path} holds only an adapter. Serve its run, or export that to onnx."
        )
