"""Beginning at the weights of a finished run."""

from gluetune.core.model import Model, readout_prefix
from gluetune.errors import UsageError
from gluetune.readouts.head import Head
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training.build import backbone_only, read_tensors
from gluetune.training.saved import load_run, recipe_of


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
            if not part.merge(folded):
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
