"""Settling a run's recipe: from the arguments, from an earlier run, and from measurements on the model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.model import Model
from gluetune.core.time_limit import TimeLimit
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.methods import compose, registry
from gluetune.methods.basic import QUANTIZED
from gluetune.pipeline.job import Job
from gluetune.pipeline.splits import TaskSplits
from gluetune.privacy.accounts import Account, sample_rate
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.resolve import traits
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.task import Task
from gluetune.training import default_models, defaults, measuring, saved
from gluetune.training.pieces import pieces, recipe_of
from gluetune.training.trainer import selection_steps


def resolve_recipe(
    job: Job, device: torch.device, pretrained: Pretrained | None = None
) -> tuple[Recipe, Pretrained | None]:
    """Return the run's recipe, and its pretrained model unless the method needs none.

    A resumed run keeps all that was settled at its start, such as the precision and the step count. Only
    the options that save memory may change. Give `pretrained` if the model has been chosen already.
    """
    args, (task, *extra_tasks) = job.args, job.tasks
    if job.record.recipe:
        changes = args.model_dump(include={"micro_batch_size", "recompute", "compile"}, exclude_unset=True)
        return recipe_of(job.folder, job.record).replace(**changes), saved.pretrained_of(job.record, args)
    args = _with_implied_model(args)
    if source := starting_run(args):
        pretrained, args = _inherit(args, job.tasks, *source)
        _, earlier = source
        names = " and ".join(learned.task.name for learned in earlier.learned)
        method = earlier.recipe["method"] + (
            " with model-labelled rows" if earlier.protocol.labelled_by else ""
        )
        job.record.protocol.warm_starts = [*earlier.protocol.warm_starts, f"{method} on {names}"]
    elif pretrained is None:
        # A private run may not look at its rows to tell their language.
        pretrained = default_models.find_pretrained(args, task, () if args.epsilon else job.rows.examples)
    sizes = job.clients.sizes() if job.clients else []
    rows = len(job.rows) or sum(sizes)  # Real sites keep their rows.
    return defaults.make_recipe(
        args, task, rows, pretrained, device, extra_tasks=extra_tasks, clients=len(sizes)
    ), pretrained


def enrol_rows(job: Job, recipe: Recipe, pretrained: Pretrained | None, *, resumed: bool) -> Recipe:
    """Enrol the federated clients, or open the privacy account and return the recipe with its noise set."""
    ledger = job.splits[0].ledger
    if job.clients:
        job.enrolled = job.clients.enrol(recipe, pretrained, resumed=resumed)
    elif recipe.privacy and ledger:
        rate = sample_rate(recipe.batch_size, len(job.rows))
        job.account = Account.calibrated(ledger, recipe.privacy, rate, recipe.steps)
        ledger.check()
        return recipe.replace(privacy=job.account.budget)
    return recipe


def measure_defaults(job: Job, model: Model, recipe: Recipe) -> Recipe:
    """Return the recipe with the steps that fit in `--time-limit`, and a measured rate if it has none."""
    if not recipe.steps:
        return recipe
    needs_rate = job.args.lr is None and not recipe.lr
    if limit := job.time_limit:
        reserved_steps = measuring.MEASURING_STEPS if needs_rate else 0
        recipe = recipe.replace(steps=_steps_in_time(job, model, recipe, limit, reserved_steps))
    return (
        recipe.replace(lr=measuring.measure_rate(model, recipe, job.rows.examples)) if needs_rate else recipe
    )


def _steps_in_time(job: Job, model: Model, recipe: Recipe, limit: TimeLimit, reserved_steps: int) -> int:
    """Return how many steps leave time for scoring and for `reserved_steps` more. Refuse a hopeless limit."""
    tokens, examples = tokens_predicted(model, recipe, job.splits), job.rows.examples
    if job.clients:
        # Real sites keep their rows, so the scored ones stand in for them.
        if sample := examples or job.splits[0].validation_rows:
            measuring.require_time(limit, measuring.estimate_pace(model, recipe, sample), tokens, 0)
        return recipe.steps  # The rounds stop when the time is up.
    # One real step may take minutes, so a hopeless limit is refused on a cheap estimate first.
    estimate = measuring.estimate_pace(model, recipe, examples)
    measuring.require_time(limit, estimate, tokens, measuring.TIMED_STEPS + reserved_steps + 1)
    pace = measuring.measure_pace(model, recipe, examples, limit.seconds)
    measuring.require_time(limit, pace, tokens, reserved_steps + 1)
    left = limit.seconds * measuring.PLANNED_SHARE - job.seconds - tokens * pace.seconds_per_token_predicted
    per_step = (
        pace.seconds_per_step
        + _tokens_evaluated_per_step(job, model, recipe) * pace.seconds_per_token_predicted
    )
    return max(1, min(recipe.steps, int(left / per_step) - reserved_steps))


def _tokens_evaluated_per_step(job: Job, model: Model, recipe: Recipe) -> float:
    """Return the tokens that `--eval-every` and `--select-every` predict on, spread over the steps."""
    return sum(
        _tokens_in(model, splits, split) * len(recipe.steps_at(interval)) / recipe.steps
        for splits in job.splits
        for interval, rows in ((job.args.eval_every, splits.scored), (recipe.select_every, splits.selection))
        for split in (rows if interval else ())
    )


def _tokens_in(model: Model, splits: TaskSplits, split: Split) -> float:
    return measuring.mean_tokens(model.for_task(splits.task.name), split.examples) * len(split)


def tokens_predicted(model: Model, recipe: Recipe, tasks: Sequence[TaskSplits]) -> float:
    """Return about how many tokens a run predicts on, to select a checkpoint and to compute its score."""
    # Selections at a fixed interval are counted with the steps, but for the last.
    selections = 1 if recipe.select_every else len(selection_steps(recipe))
    return sum(
        _tokens_in(model, splits, split)
        for splits in tasks
        for split in (*splits.predicted, *splits.selection * selections)
    )


def starting_run(args: TrainArguments) -> tuple[RunFolder, Record] | None:
    """Return the finished run that `--init-from` names, if any."""
    if args.init_from is None:
        return None
    folder = RunFolder(Path(args.init_from))
    return folder, folder.read_single("--init-from")


def _with_implied_model(args: TrainArguments) -> TrainArguments:
    """Fill in the model for a method that implies one: its teacher's, or a network over word vectors."""
    specs = compose.completed(registry.parse(args.method)) if args.method else []
    model = args.model or compose.implied_model(args)
    if earlier := starting_run(args):
        _refuse_pruned_start(*earlier)
    for spec in specs:
        if spec.model == "teacher" and args.teacher:
            model = _backbone_of_teacher(args, spec.name)
    return args.replace(model=model)


def _refuse_pruned_start(folder: RunFolder, record: Record) -> None:
    """Refuse to continue a run that dropped layers, whose weights would land on the wrong ones."""
    specs = registry.every_spec()
    if "cut" in traits(specs[name] for name in recipe_of(folder, record).names("part") if name in specs):
        raise UsageError(
            "bad_warm_start",
            f"{folder.path} has fewer blocks than the model that it was cut from, so --init-from cannot "
            "go on from it. Export it with --format transformers, and give that as --model.",
        )


def _backbone_of_teacher(args: TrainArguments, method: str) -> str:
    """Return the pretrained model that the teacher was trained from, which the student is cut from too."""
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


def _inherit(
    args: TrainArguments, tasks: Sequence[Task], folder: RunFolder, source: Record
) -> tuple[Pretrained | None, TrainArguments]:
    """Return the pretrained model of the run in `folder`, and `args` with that run's method and options.

    The user's method and options win over the inherited ones.
    """
    recipe = recipe_of(folder, source)
    pretrained = saved.pretrained_of(source, args)
    if recipe.model is None:
        raise UsageError(
            "bad_warm_start", f"{recipe.method} has no backbone to pass on or to start. Drop --init-from."
        )
    if args.model and _canonical(args.model) not in (recipe.model, pretrained and pretrained.id):
        raise UsageError(
            "bad_warm_start",
            f"{folder.path} was trained from {recipe.model}, not {args.model}. Drop --model.",
        )
    method = args.method or recipe.method
    named = registry.parse(method)
    readout = defaults.default_readout(named, tasks, pretrained)
    shared = {spec.name for spec in compose.completed(named, readout=readout)} if args.method else None
    same_task = (source.task.classes, source.task.fields) == (tasks[0].classes, tasks[0].fields)
    options = {}
    for spec, stored in pieces(recipe, "vectors", "backbone", "readout", "part"):
        is_kept = shared is None or spec.name in shared or spec.slot in ("vectors", "backbone")
        if is_kept and (same_task or "task_wording" not in spec.has):
            # A model or a method may impose other defaults on the vectors, which the source may have
            # overruled.
            is_vectors = spec.slot == "vectors"
            options[spec.name] = stored.model_dump(exclude_none=is_vectors, exclude_defaults=not is_vectors)
        elif is_kept:
            options[spec.name] = stored.model_dump(include=set(spec.for_any_task), exclude_defaults=True)
    options |= {name: options.get(name, {}) | given for name, given in args.options.items()}
    stays_quantized = traits(compose.with_included(named)).isdisjoint(QUANTIZED.bars)
    return pretrained, args.replace(
        method=method,
        options={name: values for name, values in options.items() if values},
        max_length=args.max_length or recipe.max_length,
        model=recipe.model,
        quantize=args.quantize or (recipe.quantize if stays_quantized else None),
    )


def _canonical(model: str) -> str:
    small = registry.small_model(model)
    return small.name if small else Pretrained.find(model).id
