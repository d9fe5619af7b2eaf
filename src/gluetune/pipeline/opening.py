"""Opening what a MODEL argument names: a run, a hub id, a folder or an API. Weights load on first use."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gluetune.analysis.averaging import EnsembleAverage
from gluetune.core.estimator import Estimator
from gluetune.data.descriptions import by_class
from gluetune.data.tables.options import TableOptions, flag
from gluetune.errors import UsageError
from gluetune.exporting.manifest import is_export, read_manifest
from gluetune.methods import registry
from gluetune.pipeline.exported import (
    open_onnx,
    open_transformers_export,
)
from gluetune.pipeline.fine_tuned import open_fine_tuned
from gluetune.pipeline.language_models.endpoint import base_url, is_api_model
from gluetune.pipeline.language_models.prompted_model import PromptedModel
from gluetune.pipeline.language_models.wording import choose_prompting
from gluetune.pipeline.predictor import OpenModel, Predictor
from gluetune.pipeline.threshold import Threshold
from gluetune.recipes.arguments import PathLike, PromptArguments, Runtime
from gluetune.recipes.recipe import Budget, Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import PinnedModel, Protocol, Record
from gluetune.tasks.catalog import find as find_benchmark
from gluetune.tasks.matching import TaskMapping
from gluetune.tasks.task import Example, Task
from gluetune.training.standalone import is_standalone, load_standalone

if TYPE_CHECKING:
    from gluetune.backbones.pretrained import Pretrained


def open_model(
    model: PathLike,
    runtime: Runtime,
    table: TableOptions,
    rows: Any = None,
    as_task: str | None = None,
    *,
    among_others: bool = False,
    teaches: Task | None = None,
) -> OpenModel:
    """Open a run, a pretrained classifier or a language model, without loading its weights.

    Args:
        model: A run's folder, a hub id, a model folder or `openai:NAME`.
        runtime: How to load and run it.
        table: The options for reading rows. `classes` is removed from it if it names a checkpoint's outputs.
        rows: The task to be predicted, which picks the head of a multi-task run.
        as_task: Picks that head by name instead.
        among_others: The command loads other models too, so `--base-model` may be meant for one of those,
            and `--revision` and `--quantize` are.
        teaches: The task of which it is the teacher. An inference model then judges that task's class names.
    """
    registry.load_plugins(runtime.plugin)
    if among_others:
        runtime = runtime.model_copy(update={"revision": None, "quantize": None})
    folder = RunFolder(Path(model))
    asking = runtime if isinstance(runtime, PromptArguments) else PromptArguments(**_runtime_options(runtime))
    if not is_api_model(model) and folder.is_run():
        _refuse_prompt_options(asking, f"{folder.path} is a run, which keeps its own way of asking")
        if runtime.revision:
            raise UsageError(
                "bad_option", f"{folder.path} is a run, which finds its own base model. Drop --revision."
            )
        folder = folder.for_task(as_task) if as_task else _facing_rows(folder, rows)
        return open_run(folder, folder.read_predictor(), runtime, among_others=among_others)
    if runtime.base_model and not among_others:
        raise UsageError(
            "bad_option",
            f"--base-model says where a run's model is, and {os.fspath(model)} is no run. Drop it.",
        )
    if as_task:
        raise UsageError(
            "bad_option", f"--as-task picks one of a run's tasks, and {os.fspath(model)} is no run. Drop it."
        )
    if is_api_model(model):
        if runtime.revision or runtime.quantize:
            raise UsageError("unused_option", "An API model takes no --revision or --quantize. Drop them.")
        base_url(runtime)
        return _open_language_model(os.fspath(model), None, asking)
    manifest = read_manifest(folder.path) if is_export(folder.path) else None
    if manifest and manifest.export == "onnx":
        _refuse_prompt_options(asking, f"{folder.path} is an ONNX export")
        return open_onnx(folder.path, manifest, runtime, among_others)
    from gluetune.backbones.pretrained import Pretrained

    pretrained = Pretrained.named(os.fspath(model), runtime)
    if runtime.base_url and not among_others:
        raise UsageError("unused_option", f"--base-url is for an API model. Write openai:{os.fspath(model)}.")
    is_judge = "entailment" in map(str.casefold, pretrained.labels)
    if is_judge and teaches and teaches.classes and len(teaches.fields) == 1:
        return _open_judge(pretrained, asking)
    # An encoder is more often given by mistake for its fine-tuned copy, and a T5 may have learned the task.
    is_meant = pretrained.language_model == "causal" or (
        pretrained.language_model and asking.prompt_options()
    )
    if is_meant and not pretrained.labels:
        return _open_language_model(pretrained.id, pretrained, asking)
    _refuse_prompt_options(asking, f"{pretrained.id} is no language model")
    if manifest:
        return open_transformers_export(pretrained, manifest, runtime, table)
    return open_fine_tuned(pretrained, runtime, table)


def _runtime_options(runtime: Runtime) -> dict[str, Any]:
    return runtime.model_dump(include=set(Runtime.model_fields))


def _refuse_prompt_options(asking: PromptArguments, reason: str) -> None:
    if given := asking.prompt_options():
        raise UsageError("unused_option", f"{reason}. Drop {' and '.join(map(flag, given))}.")


def _open_language_model(name: str, pretrained: "Pretrained | None", asking: PromptArguments) -> OpenModel:
    """Open a language model that has no task yet. An API has no `pretrained`."""
    if pretrained is None and not name.partition(":")[2].strip():
        raise UsageError(
            "unknown_model", f"{name} names no model. Write the API's name for it after the colon."
        )

    backbone = pretrained.identified() if pretrained else None

    def for_task(task: Task, demonstrations: Sequence[Example]) -> OpenModel:
        prompting = choose_prompting(task, pretrained, asking, len(demonstrations))
        prompted = PromptedModel(name, pretrained, task, prompting, demonstrations, asking)
        return _open_prompted(prompted, backbone)

    return OpenModel(
        None,
        lambda task: for_task(task, ()).predictor(task),
        backbone,
        for_task=for_task,
    )


def _open_judge(pretrained: "Pretrained", asking: PromptArguments) -> OpenModel:
    """Open an inference model as a zero-shot classifier."""
    from gluetune.core.network import Network
    from gluetune.training.saved import load_judge

    def predictor(task: Task) -> Predictor:
        described = by_class(task, asking.descriptions)
        phrases = [(described.get(name) or name.replace("_", " ")).rstrip(".") for name in task.classes]
        model, recipe = load_judge(pretrained, task, asking, phrases if described else None)
        return Predictor([Network(model)], recipe, TaskMapping(task, task), asking.batch_size)

    return OpenModel(None, predictor, pretrained.identified())


def _open_prompted(prompted: PromptedModel, backbone: PinnedModel | None) -> OpenModel:
    def predictor(task: Task) -> Predictor:
        prompted.unparsed.clear()
        return Predictor(
            [],
            prompted.recipe,
            TaskMapping(prompted.task, task),
            prompted.runtime.batch_size,
            prompted=prompted,
        )

    protocol = Protocol(prompting=prompted.prompting)
    return OpenModel(prompted.task, predictor, backbone, protocol, standalone=prompted.pretrained is None)


def _open_evaluation(folder: RunFolder, record: Record, runtime: Runtime, among_others: bool) -> OpenModel:
    """Open the language model that `evaluate` scored, with the same prompt and demonstrations."""
    kept, prompting = record.language_model, record.protocol.prompting
    assert kept and prompting

    @cache
    def opened() -> OpenModel:
        from gluetune.training.saved import among_several, as_recorded, pretrained_of

        # A run may come from anyone, so it must never choose where the rows and the key are sent.
        if kept.base_url and kept.base_url != base_url(runtime):
            raise UsageError(
                "other_endpoint",
                f"{folder.path} asked a model at {kept.base_url}. To send rows and your key there, give "
                "that address as --base-url.",
            )
        pretrained = pretrained_of(record, among_several(record, runtime) if among_others else runtime)
        name = pretrained.id if pretrained else record.recipe["model"]
        settings = as_recorded(folder, record, runtime, pretrained) if pretrained else runtime
        prompted = PromptedModel(name, pretrained, record.task, prompting, kept.demonstrations, settings)
        return _open_prompted(prompted, record.backbone)

    return OpenModel(record.task, lambda task: opened().predictor(task), record.backbone, record.protocol)


def _facing_rows(folder: RunFolder, rows: Any) -> RunFolder:
    """Return the folder of the task that `rows` belong to. Refuse if a multi-task run leaves it unclear."""
    learned = [each.task for each in folder.read_predictor().learned]
    if len(learned) == 1:
        return folder
    if isinstance(rows, str | os.PathLike):
        with suppress(UsageError):
            return folder.for_task(os.fspath(rows))
    tables = [task for task in learned if task.columns]
    if len(tables) == 1 and not (isinstance(rows, str) and find_benchmark(rows)):
        return folder.for_task(tables[0].name)
    names = ", ".join(task.name for task in learned)
    raise UsageError(
        "which_task", f"{folder.path} learned {names}. Say which one answers with --as-task NAME."
    )


def open_run(folder: RunFolder, record: Record, runtime: Runtime, *, among_others: bool = False) -> OpenModel:
    """Open a finished run or an ensemble. See `open_model` for `among_others`."""
    if record.language_model:
        return _open_evaluation(folder, record, runtime, among_others)

    @cache
    def load() -> tuple[Sequence[Estimator], Recipe, EnsembleAverage | None]:
        if not (members := folder.members()):
            model, recipe = _load_estimator(folder, record, runtime, among_others=among_others)
            return [model], recipe, None
        records = {member: member.read_trained() for member in members}
        loaded = (_load_estimator(*each, runtime, among_others=True) for each in records.items())
        models, recipes = zip(*loaded, strict=True)
        named = {key: record.recipe[key] for key in ("method", "model", "seed")}
        # The first member's budget does not hold for them all.
        budget = record.recipe.get("privacy")
        named |= {"pieces": {}, "privacy": budget and Budget.model_validate(budget)}
        return models, recipes[0].model_copy(update=named), EnsembleAverage.of(members)

    def predictor(task: Task) -> Predictor:
        match = TaskMapping(record.task, task)
        models, recipe, average = load()
        return Predictor(models, recipe, match, runtime.batch_size, average)

    return OpenModel(
        record.task,
        predictor,
        record.backbone,
        record.protocol,
        record.recipe.get("metric"),
        record.plugin_hashes,
        record.privacy,
        is_standalone(record),
        threshold=Threshold.of(record.handoff),
    )


def _load_estimator(
    folder: RunFolder, record: Record, runtime: Runtime, *, among_others: bool
) -> tuple[Estimator, Recipe]:
    """Load one finished run, importing torch only if it needs that. See `open_model` for `among_others`."""
    if is_standalone(record):
        return load_standalone(folder, record)

    from gluetune.core.network import Network
    from gluetune.methods.baselines.blend import with_saved_blend
    from gluetune.training.saved import among_several, load_run

    model, recipe = load_run(
        folder, record, among_several(record, runtime) if among_others else runtime, runtime.quantize
    )
    return with_saved_blend(Network(model), folder, recipe, record.task), recipe
