"""What a run takes over from another, besides weights: the backbone, and with `--init-from` the method."""

from pathlib import Path

from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import UsageError
from gluetune.methods import compose, registry
from gluetune.recipes.arguments import TrainArguments
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training import saved
from gluetune.training.build import pieces


def starting_run(args: TrainArguments) -> tuple[RunFolder, Record] | None:
    if args.init_from is None:
        return None
    folder = RunFolder(Path(args.init_from))
    return folder, folder.read_single("--init-from")


def with_fitting_model(args: TrainArguments) -> TrainArguments:
    """Some methods imply the model: the teacher that it is cut from, or a network over word vectors."""
    specs = compose.completed(registry.parse(args.method)) if args.method else []
    model = args.model or compose.implied_model(args)
    if earlier := starting_run(args):
        _refuse_cut_start(*earlier)
    for spec in specs:
        if spec.model == "teacher" and args.teacher:
            model = _backbone_of_teacher(args, spec.name)
    return args.model_copy(update={"model": model})


def _refuse_cut_start(folder: RunFolder, record: Record) -> None:
    """Its blocks would land on the first ones of the whole model, under the pretrained rest."""
    if "layer-cut" in record.recipe["pieces"].get("part", {}):
        raise UsageError(
            "bad_warm_start",
            f"{folder.path} has fewer blocks than the model that it was cut from, so --init-from cannot "
            "go on from it. Export it with --format transformers, and give that as --model.",
        )


def _backbone_of_teacher(args: TrainArguments, method: str) -> str:
    teacher, folder = args.teacher[0], RunFolder(Path(args.teacher[0]))
    if folder.exists():
        record = folder.read_single(method)
        if (backbone := saved.pretrained_of(record, saved.among_several(record, args))) is None:
            raise UsageError("bad_teacher", f"{method} cuts a transformer, and --teacher {teacher} is none.")
        teacher = backbone.id
    if args.init_from or (args.model and Pretrained.find(args.model).id != Pretrained.find(teacher).id):
        rival = "--init-from" if args.init_from else "--model"
        raise UsageError("bad_combination", f"{method} cuts its student from the teacher. Drop {rival}.")
    return teacher


def inherit(
    args: TrainArguments, task: Task, folder: RunFolder, source: Record
) -> tuple[Pretrained | None, TrainArguments]:
    """A warm start keeps its source's backbone and, unless told otherwise, its method and options."""
    recipe = saved.recipe_of(folder, source)
    pretrained = saved.pretrained_of(source, args)
    if recipe.model is None or registry.mentions(args.method, "tfidf"):
        raise UsageError("bad_warm_start", "tfidf has no backbone to pass on or to start. Drop --init-from.")
    if args.model and _canonical(args.model) not in (recipe.model, pretrained and pretrained.id):
        raise UsageError(
            "bad_warm_start",
            f"{folder.path} was trained from {recipe.model}, not {args.model}. Drop --model.",
        )
    method = args.method or recipe.method
    shared = {spec.name for spec in compose.completed(registry.parse(method))} if args.method else None
    if source.task.classes != task.classes or source.task.fields != task.fields:
        recipe.pieces["readout"].pop("prompted", None)  # Its template and words were for another task.
    options = {
        # A model or a method may impose other defaults on the vectors, which the source may have overruled.
        spec.name: own.model_dump(exclude_none=slot == "vectors", exclude_defaults=slot != "vectors")
        for slot in ("vectors", "backbone", "readout", "part")
        for spec, own in pieces(recipe, slot)
        if shared is None or spec.name in shared or slot in ("vectors", "backbone")
    }
    options |= {name: options.get(name, {}) | own for name, own in args.options.items()}
    inherited = {"method": method, "options": {name: own for name, own in options.items() if own}}
    return pretrained, args.model_copy(
        update=inherited | {"max_length": args.max_length or recipe.max_length, "model": recipe.model}
    )


def _canonical(model: str) -> str:
    small = registry.small_model(model)
    return small.name if small else Pretrained.find(model).id
