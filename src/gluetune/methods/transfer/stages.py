"""What ATTEMPT, MPT, PEMT and MixDA train first."""

from collections.abc import Sequence

from gluetune.errors import UsageError
from gluetune.methods.transfer.options import (
    AttemptOptions,
    DomainOptions,
    MixdaOptions,
    MptOptions,
    PemtOptions,
    PemtSourceOptions,
)
from gluetune.methods.transfer.sources import check_run, chosen, names, part_of, prompt_from
from gluetune.recipes.stages import Source, Stage, StagedOptions, StageRunner, Start
from gluetune.tasks import catalog
from gluetune.tasks.task import Task

_OF_THE_STAGES = set(StagedOptions.model_fields)
_CLASSES_NAMED = 6


def attempt(options: AttemptOptions, lab: StageRunner) -> Start:
    """A prompt per source and, last, any run that trained the attention."""
    sources = chosen(lab)
    needs = [prompt_from(source, options) for source in sources]
    if options.pretrain_attention:
        own = options.model_dump(exclude={*_OF_THE_STAGES, "pretrain_attention"})
        needs.append(Stage("attempt", sources, own, after=tuple(needs)))
    return Start(lab.train(needs), names(sources))


def mpt(options: MptOptions, lab: StageRunner) -> Start:
    sources = chosen(lab)
    if len(sources) == 1 and (run := sources[0].run) and part_of(run)[0] == "mpt-source":
        check_run(run, ["mpt-source"], length=options.length)
        return Start([run], [own.task.name for own in run.read().learned])
    teachers = _teachers(sources, options, lab)
    shared = Stage("mpt-source", sources, options.model_dump(exclude=_OF_THE_STAGES), after=teachers)
    return Start(lab.train([shared]), names(sources))


def mpt_source(options: MptOptions, lab: StageRunner) -> Start:
    """A teacher for each of the run's tasks, in their order."""
    sources = lab.given or lab.targets
    if len(sources) != len(lab.targets):
        raise UsageError(
            "bad_source",
            f"mpt-source needs a teacher for each of its {len(lab.targets)} task(s), and --source names "
            f"{len(sources)}. Give one per task in the same order, or none.",
        )
    return Start(lab.train(_teachers(sources, options, lab)), names(sources))


def _teachers(sources: Sequence[Source], options: MptOptions, lab: StageRunner) -> list[Stage | Source]:
    for run in filter(None, (source.run for source in sources)):
        check_run(run, ["prompt-tuning", "spot"])
        ((readout, own),) = run.read().recipe["pieces"]["readout"].items()
        ((wanted, ours),) = lab.recipe.pieces["readout"].items()
        if (readout, own.get("pooling")) != (wanted, ours.get("pooling")):
            raise UsageError(
                "bad_source",
                f"--source {run.path} cannot teach, because its readout is not this run's {wanted} with the "
                "same pooling. Give its task as the source instead.",
            )
    return [prompt_from(source, options) for source in sources]


def pemt(options: PemtOptions, lab: StageRunner) -> Start:
    sources = chosen(lab)
    descriptions = options.source_descriptions or (None,) * len(sources)
    if len(descriptions) != len(sources):
        raise UsageError(
            "bad_option",
            f"pemt.source_descriptions has {len(descriptions)} sentence(s) for {', '.join(names(sources))}. "
            "Give one for each, joined by |.",
        )
    for run in filter(None, (source.run for source in sources)):
        check_run(run, ["pemt-source"], rank=options.rank)
    needs = [
        source if source.run else Stage("pemt-source", [source], {"rank": options.rank, "description": words})
        for source, words in zip(sources, descriptions, strict=True)
    ]
    return Start(lab.train(needs), names(sources), _described(options, lab))


def pemt_source(options: PemtSourceOptions, lab: StageRunner) -> Start:
    if lab.given:
        raise UsageError("unused_option", "pemt-source learns from no sources. Drop --source, or use pemt.")
    return Start((), (), _described(options, lab))


def _described(options: PemtSourceOptions, lab: StageRunner) -> dict[str, str]:
    """The run keeps the sentence, because its prompt is as long."""
    return {"description": options.description or describe(lab.tasks[0])}


def describe(task: Task) -> str:
    if benchmark := catalog.BENCHMARKS.get(task.name):
        goal = f"answer: {benchmark.summary}"
    elif task.classes:
        goal = f"choose among {', '.join(task.classes[:_CLASSES_NAMED])}."
    else:
        goal = "give a number."
    return f"Given {' and '.join(task.fields).replace('_', ' ')}, the task is to {goal}"


def mixda(options: MixdaOptions, lab: StageRunner) -> Start:
    """An adapter per domain, which unless told is the text of the task's own training rows."""
    domains = lab.given or lab.targets
    general = lab.source(options.general) if options.general else None
    own = options.model_dump(mode="json", include=set(DomainOptions.model_fields))
    for run in filter(None, (domain.run for domain in domains)):
        check_run(run, ["mixda-domain"], layers=own["layers"])
    needs = [
        domain if domain.run else Stage("mixda-domain", [domain], own, kind="text", general=general or domain)
        for domain in domains
    ]
    return Start(lab.train(needs), names(domains))
