"""Opening and running an export wherever a model predicts. An ONNX export needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gluetune.core.estimator import Inferred
from gluetune.data.tables.declaration import declare
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError, needing_extra
from gluetune.exporting.manifest import Manifest, damaged_export
from gluetune.exporting.script import Script
from gluetune.files import joint_digest
from gluetune.pipeline.fine_tuned import open_fine_tuned
from gluetune.pipeline.predictor import OpenModel, Predictor
from gluetune.pipeline.threshold import Threshold
from gluetune.progress import progress
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import PinnedModel
from gluetune.tasks.matching import TaskMapping
from gluetune.tasks.task import Example, Task

if TYPE_CHECKING:
    from gluetune.backbones.pretrained import Pretrained

_ROWS_BETWEEN_REPORTS = 256


def open_onnx(folder: Path, manifest: Manifest, runtime: Runtime, among_others: bool) -> OpenModel:
    """Open an ONNX export. With `among_others`, the options that it cannot take may be for another model."""
    fixed = {"max_length", "precision", "quantize", "revision", "compile"}
    given = list(runtime.model_dump(include=fixed, exclude_defaults=True))
    given += ["device"] if runtime.device not in (None, "cpu") else []
    if given and not among_others:
        raise UsageError(
            "unused_option",
            f"{folder} is an ONNX export, which runs on the CPU as it was written. Drop {flag(given[0])}.",
        )
    exported = exported_task(manifest)

    def predictor(task: Task) -> Predictor:
        learned = replace(task, kind=exported.kind, classes=exported.classes)
        match, model = TaskMapping(learned, task), OnnxModel(folder, manifest, learned)
        return Predictor([], model.recipe, match, runtime.batch_size, exported=model)

    files = sorted([*folder.glob("model.onnx*"), *folder.glob("*.json")])
    pinned = PinnedModel(id=str(folder.resolve()), revision=joint_digest(files))
    return _as_exported(OpenModel(exported, predictor, pinned, standalone=True), manifest)


def open_transformers_export(
    pretrained: "Pretrained", manifest: Manifest, runtime: Runtime, table: TableOptions
) -> OpenModel:
    """Open an export in transformers' format, with the columns and the calibration of its run."""
    # An export was checked in fp32, so it answers so on every machine, unless that takes too much memory.
    if runtime.precision == "auto" and not pretrained.is_large:
        runtime = runtime.model_copy(update={"precision": "fp32"})
    is_renamed = bool(table.get("classes"))
    checkpoint = open_fine_tuned(pretrained, runtime, table)

    def predictor(task: Task) -> Predictor:
        loaded = checkpoint.predictor(task)
        if manifest.offsets:
            _restore_offsets(loaded.models[0], manifest.offsets)
        return loaded

    task = checkpoint.table_task
    if manifest.columns or manifest.reading.paired:
        task = replace(exported_task(manifest), classes=task.classes if task else ())
        if is_renamed:  # The stored numbers stand for the names that were replaced.
            task = replace(task, reading=replace(manifest.table, numbering={}))
    return _as_exported(replace(checkpoint, table_task=task, predictor=predictor), manifest)


def _as_exported(opened: OpenModel, manifest: Manifest) -> OpenModel:
    """Return `opened` with the metric and the threshold that the export keeps."""
    return replace(
        opened, metric=manifest.metric, threshold=Threshold(manifest.min_confidence, manifest.handoff)
    )


def exported_task(manifest: Manifest) -> Task:
    """Return the task that a table is read as, to be answered by an export."""
    fields = ["text", "text_pair"] if manifest.reading.paired else ["text"]
    classes = () if manifest.kind == "number" else tuple(manifest.labels)
    task = declare("table", manifest.kind, classes, dict.fromkeys(fields, ()))
    return replace(
        task,
        columns=manifest.columns,
        positive=manifest.positive,
        bounds=manifest.bounds,
        reading=manifest.table,
    )


class OnnxModel:
    """An ONNX export, loaded to answer the rows of `task`."""

    device = None

    def __init__(self, folder: Path, manifest: Manifest, task: Task) -> None:
        if len(task.inputs) != 1 + manifest.reading.paired:
            reads = "pairs of texts" if manifest.reading.paired else "single texts"
            raise UsageError("wrong_task", f"{folder} reads {reads}, and {task.name} has other rows.")
        with needing_extra("serve", "An ONNX export"):
            import onnxruntime  # noqa: F401
        try:
            self._answer = Script(manifest).load(folder)
        except Exception as error:  # ONNX Runtime and tokenizers raise nothing narrower.
            raise damaged_export(folder, f"its model or tokenizer does not load ({error})") from None
        self._task = task
        precision = manifest.quantize or "fp32"
        self.recipe = Recipe(
            model=str(folder), method="onnx", pieces={}, max_length=None, precision=precision
        )

    def infer(self, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
        """Return the prediction for each of `examples`. An export does not count what it truncates."""
        predictions = []
        with progress("Predicting", len(examples)) as show_progress:
            for start in range(0, len(examples), _ROWS_BETWEEN_REPORTS):
                predictions += self._answer(self._task, examples[start : start + _ROWS_BETWEEN_REPORTS])
                show_progress(len(predictions), "")
        return Inferred(predictions, 0)


def _restore_offsets(network: Any, offsets: Sequence[float]) -> None:
    """Move an export's class weights or thresholds out of its bias, so that its confidences are the run's."""
    layer, answer = network.model.readout.layer, network.model.readout.answer
    answer.offsets.copy_(answer.offsets.new_tensor(offsets))
    layer.bias.data -= answer.offsets
