"""`export`: a run as a folder that other tools load."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from gluetune.api.outputs import Outcome
from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.exporting.checking import Check
from gluetune.exporting.folder import ExportFolder
from gluetune.exporting.formats import Format, require_extra
from gluetune.exporting.samples import find_sample
from gluetune.methods import registry
from gluetune.recipes.arguments import Count, PathLike, Runtime, Seed, parse
from gluetune.runs.folder import RunFolder


class Export(Check, Outcome):
    """An export and how it compares with its run."""

    run: str
    out: str
    format: Format
    quantize: str | None


class _Options(Runtime):
    format: Format
    quantize: Literal["int8"] | None = None
    limit: Count
    data_seed: Seed
    data_dir: Path | None = None


def export(
    run: PathLike,
    *,
    format: str,
    out: PathLike,
    quantize: str | None = None,
    task: Any = None,
    split: str | None = None,
    limit: int = 500,
    data_seed: int = 0,
    data_dir: PathLike | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    base_model: PathLike | Sequence[PathLike] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    overwrite: bool = False,
    **table: Unpack[TableOptions],
) -> Export:
    """Write `run` to the folder `out` as `transformers`, `peft` or `onnx`, with a model card.

    The export is then loaded as its card says, and compared with the run on up to `limit` rows of `task`.
    Without one, they come from the run's own data if that is still there, and else from built-in texts.
    Of a joint run, `task` names the one to export.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options, table = parse(_Options, given | dict(table) | {"device": "cpu", "precision": "fp32"})
    if options.quantize and options.format != "onnx":
        raise UsageError("bad_option", f"--quantize needs --format onnx, not {options.format}. Drop one.")
    require_extra(options.format)
    source, target = RunFolder(Path(run)), ExportFolder(Path(out), overwrite)
    if source.read_trained().further_tasks:
        source, task = _pick(source, task), None
    record = source.read_single("export")
    target.check_free()
    bases = [record.backbone.id, *options.base_model] if record.backbone else []
    if target.path.resolve() in {Path(base).resolve() for base in bases if Path(base).is_dir()}:
        raise UsageError(
            "bad_output",
            f"{source.path} was trained from the model in {target.path}, and cannot load without it. "
            "Choose another --out.",
        )
    registry.load_plugins(options.plugin)

    from gluetune.exporting.exporter import Exporter

    exporter = Exporter(source, record, options, options.format, options.quantize)
    sample = find_sample(record, task, split, options.data_dir, table)
    check = exporter.export(target, sample.limited(options.limit, options.data_seed))
    return Export(
        **dict(check),
        run=str(source.path),
        out=str(target.path),
        format=options.format,
        quantize=exporter.quantize,
    )


def _pick(joint: RunFolder, task: Any) -> RunFolder:
    if not isinstance(task, str | os.PathLike):
        names = ", ".join(own.task.name for own in joint.read().learned)
        raise UsageError("which_task", f"{joint.path} learned {names}. Name the one to export with --task.")
    return joint.facing(os.fspath(task))
