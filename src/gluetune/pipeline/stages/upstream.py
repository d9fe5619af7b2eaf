"""What a method needs before it trains: earlier runs, or notes on its rows."""

from collections.abc import Sequence

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.interfaces import Lesson
from gluetune.errors import UsageError
from gluetune.pipeline.recipe import starting_run
from gluetune.pipeline.splits import TaskSplits, joined
from gluetune.pipeline.stages.runner import CachingStageRunner
from gluetune.pipeline.stages.teachers import Teachers
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.spec import Options, Spec, imported
from gluetune.recipes.stages import StagedOptions
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Protocol, Record
from gluetune.tasks.task import Example
from gluetune.training.build import assemble, equip_for_training, pieces


def run_stages(
    args: TrainArguments,
    recipe: Recipe,
    pretrained: Pretrained | None,
    tasks: Sequence[TaskSplits],
    protocol: Protocol,
) -> Sequence[RunFolder]:
    """Also writes the sources into `protocol`, and into `recipe`, whose model then has room for them."""
    if (staged := _staged(args, recipe)) is None:
        return ()
    spec, options = staged
    for key in args.options.get(spec.name, {}).keys() & {"sources", "weights"}:
        raise UsageError("bad_option", f"The run fills in {spec.name}.{key}. Name its sources with --source.")
    if earlier := starting_run(args):
        if "part_state" in spec.has:
            raise UsageError(
                "bad_warm_start", f"A run of {spec.name} does not keep its sources. Drop --init-from."
            )
        protocol.sources = _inherited(args, recipe, spec.name, *earlier)
        return ()
    assert pretrained and spec.stages
    budget = options if isinstance(options, StagedOptions) else StagedOptions()
    if budget.source_steps is not None and budget.source_epochs:
        raise UsageError(
            "bad_option", f"{spec.name}.source_steps and source_epochs each set a stage's length. Give one."
        )
    start = imported(spec.stages)(options, CachingStageRunner(args, recipe, pretrained, tasks, budget))
    protocol.sources = list(start.names)
    named = {"sources": protocol.sources} if isinstance(options, StagedOptions) else {}
    recipe.pieces["part"][spec.name] |= {**named, **start.options}
    return start.runs


def rewritten_rows(
    args: TrainArguments, recipe: Recipe, pretrained: Pretrained | None, tasks: Sequence[TaskSplits]
) -> Sequence[Example]:
    """The training rows, as the pieces that note or add something leave them. Resuming asks again."""
    _staged(args, recipe)  # Rewriting is slow, so these two refuse what they can first.
    _rehearse_following(args, recipe, pretrained, tasks[0])
    rows = joined(tasks).examples
    for spec, options in (
        own for slot in recipe.pieces if slot != "shortcut" for own in pieces(recipe, slot)
    ):
        if spec.rows:
            budget = options if isinstance(options, StagedOptions) else StagedOptions()
            rows = imported(spec.rows)(
                options, CachingStageRunner(args, recipe, pretrained, tasks, budget, rows)
            )
    return rows


def _staged(args: TrainArguments, recipe: Recipe) -> tuple[Spec, Options] | None:
    staged = [(spec, options) for spec, options in pieces(recipe, "part") if spec.stages]
    if args.source and not staged:
        raise UsageError("unused_option", f"{recipe.method} learns from no sources. Drop --source.")
    if len(staged) > 1:
        names = " and ".join(spec.name for spec, _ in staged)
        raise UsageError(
            "bad_combination", f"{names} each have earlier stages, and a run has one such method."
        )
    return staged[0] if staged else None


def _rehearse_following(
    args: TrainArguments, recipe: Recipe, pretrained: Pretrained | None, rows: TaskSplits
) -> None:
    """Introduce a throwaway student to the teacher whose layers it is to follow."""
    specs = (spec for slot in ("part", "term") for spec, _ in pieces(recipe, slot))
    if followers := [spec.name for spec in specs if {"teacher", "attention_scores"} <= set(spec.needs)]:
        teachers = Teachers(args.model_copy(update={"device": "cpu", "precision": "fp32"}), [rows.task])
        lesson = Lesson(rows.training, recipe.data_seed, None, Protocol(), teacher=teachers.model)
        student = equip_for_training(assemble(recipe, rows.task, pretrained), recipe)
        for name in followers:
            student.parts[name].prepare(student, lesson)


def _inherited(
    args: TrainArguments, recipe: Recipe, part: str, folder: RunFolder, earlier: Record
) -> list[str]:
    """A run holds all that its sources taught it, so going on from one needs no stage."""
    same = earlier.recipe["pieces"].get("part", {}).get(part) == recipe.pieces["part"][part]
    if args.source or not same:
        raise UsageError(
            "bad_warm_start",
            f"The sources of {part} learn on the pretrained model, so --init-from can only go on from a "
            f"run of {part} with the same options and no --source. Drop --init-from, or export "
            f"{folder.path} and give that as --model.",
        )
    return earlier.protocol.sources
