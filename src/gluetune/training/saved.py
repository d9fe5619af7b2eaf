"""Models that already exist: a finished run, or a classifier that was trained elsewhere."""

import torch
from pydantic import ValidationError

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast, find_device
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods import compose, plugins, registry
from gluetune.methods.basic import LAST_BLOCK
from gluetune.readouts.head import Head
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training import defaults
from gluetune.training.build import assemble, load_weights, place


def recipe_of(folder: RunFolder, record: Record) -> Recipe:
    """Return a stored run's recipe. Options that are newer than the run get the values that it ran with."""
    try:
        recipe = Recipe.model_validate(record.recipe)
    except ValidationError as error:
        raise damaged(folder.record_file, "its recipe is incomplete") from error
    specs = registry.every_spec()
    for pieces in recipe.pieces.values():
        for name in pieces.keys() & specs.keys():
            pieces[name] = {**specs[name].stored_defaults, **pieces[name]}
    return recipe


def pretrained_of(record: Record, runtime: Runtime) -> Pretrained | None:
    if record.backbone is None:
        return None
    return Pretrained.of_run(record.backbone, runtime)


def among_several(record: Record, runtime: Runtime) -> Runtime:
    """Return `runtime` for one of several runs, without a `--base-model` that is meant for another."""
    if record.backbone and runtime.base_model:
        try:
            Pretrained.of_run(record.backbone, runtime)
        except UsageError as error:
            if error.code != "changed_model":
                raise
            return runtime.model_copy(update={"base_model": []})
    return runtime


def load_run(folder: RunFolder, record: Record, runtime: Runtime) -> tuple[Model, Recipe]:
    recipe = recipe_of(folder, record)
    for name in recipe.pieces.get("part", {}).keys() - registry.every_spec().keys():
        raise UsageError(
            "needs_plugin",
            f"{folder.path} was trained with {name}, from {' or '.join(recipe.plugins) or 'a plug-in'}. "
            "A run never executes code by itself, so give that file with --plugin.",
        )
    for name in recipe.pieces.get("part", {}).keys() & plugins.changed(record.plugin_hashes):
        raise UsageError(
            "changed_plugin",
            f"The code of {name} has changed since {folder.path} was trained, so its answers could change "
            "too. Restore any module of yours that it imports. The run keeps a copy of the file that it "
            f"used: give --plugin {folder.plugin_copy(name)}.",
        )
    pretrained = pretrained_of(record, runtime)
    device = find_device(runtime.device)
    changes = {
        "max_length": defaults.max_length(runtime.max_length or recipe.max_length, pretrained),
        # Left to itself, a run that was scored in fp32 stays there, and so predicts the same.
        "precision": "fp32"
        if runtime.precision == "auto" and recipe.precision == "fp32"
        else _precision(runtime, device),
        "recompute": False,
    }
    recipe = recipe.model_copy(update=changes)
    first, *further = (own.task for own in (RunFolder(folder.path).read() if folder.task else record).learned)
    model = assemble(recipe, first, pretrained, further)
    load_weights(model, folder.weights)
    return place(model, device).facing(folder.task), recipe


def load_stock(pretrained: Pretrained, task: Task, runtime: Runtime) -> tuple[Model, Recipe]:
    """A checkpoint with a head of its own, whose outputs `task.classes` names in order, or else a T5."""
    device = find_device(runtime.device)
    readout = registry.find("head" if pretrained.labels else "prompted")
    recipe = Recipe(
        model=pretrained.id,
        method="as-published",
        pieces=compose.configured(
            [readout, LAST_BLOCK], {"head": {"separator": ""}} if pretrained.labels else {}
        ),
        max_length=defaults.max_length(runtime.max_length, pretrained),
        precision=_precision(runtime, device),
    )
    model = assemble(recipe, task, pretrained)
    if isinstance(model.readout, Head):
        model.readout.keep_stock_layer(model.backbone)
    return place(model, device), recipe


def _precision(runtime: Runtime, device: torch.device) -> str:
    if runtime.precision == "auto":
        return "bf16" if bf16_is_fast(device) else "fp32"
    return runtime.precision
