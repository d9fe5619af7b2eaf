"""Models that already exist: a finished run, or a classifier that was trained elsewhere."""

import torch
from pydantic import ValidationError

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast, find_device
from gluetune.core.model import Model, readout_prefix
from gluetune.errors import UsageError
from gluetune.methods import catalog, plan
from gluetune.methods.basic import LAST_BLOCK
from gluetune.readouts.head import Head
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Runtime
from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training import defaults
from gluetune.training.assembly import assemble, backbone_only, load_weights, place, read_tensors


def recipe_of(folder: RunFolder, record: Record) -> Recipe:
    try:
        return Recipe.model_validate(record.recipe)
    except ValidationError as error:
        raise damaged(folder.record_file, "its recipe is incomplete") from error


def pretrained_of(record: Record, runtime: Runtime) -> Pretrained | None:
    if record.backbone is None:
        return None
    return Pretrained.find(record.backbone.id, record.backbone.revision, **runtime.permissions)


def load_run(folder: RunFolder, record: Record, runtime: Runtime) -> tuple[Model, Recipe]:
    recipe = recipe_of(folder, record)
    for name in recipe.pieces.get("part", {}).keys() - catalog.every_spec().keys():
        raise UsageError(
            "needs_plugin",
            f"{folder.path} was trained with {name}, from {' or '.join(recipe.plugins) or 'a plug-in'}. "
            "A run never executes code by itself, so give that file with --plugin.",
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
    readout = catalog.find("head" if pretrained.labels else "prompted")
    recipe = Recipe(
        model=pretrained.id,
        method="as-published",
        pieces=plan.configured(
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


def warm_start(model: Model, recipe: Recipe, folder: RunFolder, record: Record, runtime: Runtime) -> None:
    """Begin at a run's weights. Its parts go on training if `recipe` has them too, or else are folded."""
    source = recipe_of(folder, record)
    if _vectors_of(recipe) != _vectors_of(source):
        raise _misfit(folder, "it has other word vectors")
    tensors = read_tensors(folder.weights)
    ours, theirs = recipe.pieces.get("part", {}), source.pieces.get("part", {})
    weighty = {name.partition(".")[0] for name in tensors} & theirs.keys()
    carried = {name: tensor for name, tensor in tensors.items() if not name.startswith("readout")}
    live = model.tensors()
    reshaped = any(name.partition(".")[0] in weighty and name not in live for name in tensors)
    if reshaped or any(ours.get(name) != theirs[name] for name in weighty):
        on_host = runtime.model_copy(update={"device": "cpu", "precision": "fp32"})
        folded, _ = load_run(folder, record, on_host)
        for name, part in folded.parts.items():
            if not part.fold(folded):
                raise UsageError(
                    "bad_warm_start", f"{name} cannot be folded away. Keep it, with the same options."
                )
        carried = backbone_only(folded.saved())
    try:
        model.restore({name: tensor for name, tensor in carried.items() if name in live})
    except ValueError as error:
        raise _misfit(folder, str(error)) from None
    pooling = [own.pieces["readout"].get("head", {}).get("pooling") for own in (recipe, source)]
    learned = {own.read().task.name: own for own in folder.by_task()}
    for name, readout in model.readouts.items():
        if isinstance(readout, Head) and pooling[0] == pooling[1]:
            own = learned.get(name, folder)
            readout.continue_from(own.read().task, tensors, readout_prefix(own.task))
        elif name in learned and _reads_alike(recipe, source, readout.task, learned[name].read().task):
            ours_at = readout_prefix(None if name == next(iter(model.readouts)) else name)
            theirs_at = readout_prefix(learned[name].task)
            model.restore({ours_at + key: tensors[theirs_at + key] for key, _ in readout.named_parameters()})


def _vectors_of(recipe: Recipe) -> dict[str, object]:
    return recipe.pieces.get("vectors", {}).get("vectors", {}) | {"trains": None}


def _misfit(folder: RunFolder, cause: str) -> UsageError:
    return UsageError(
        "bad_warm_start",
        f"{folder.path} does not fit this model: {cause}. Keep its options and classes, or drop --init-from.",
    )


def _reads_alike(recipe: Recipe, source: Recipe, task: Task, learned: Task) -> bool:
    return recipe.pieces["readout"] == source.pieces["readout"] and task == learned
