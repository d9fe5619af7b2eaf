"""The traits that a run has from its task, its model and its options, and not from a method."""

from collections.abc import Sequence

from gluetune.backbones.pretrained import Pretrained
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.spec import Spec
from gluetune.tasks.task import Task

_KIND_TRAITS = {
    "class": {"shared_answers", "classes", "one_class"},
    "multilabel": {"shared_answers", "classes"},
    "number": {"shared_answers"},
}


def task_spec(tasks: Sequence[Task]) -> Spec:
    shared = set.intersection(*(_KIND_TRAITS.get(task.kind, set()) for task in tasks))
    several = {"several_tasks"} if len(tasks) > 1 else set()
    return Spec(name=" and ".join(task.name for task in tasks), slot="task", has=shared | several)


def switch_specs(args: TrainArguments, clients: int) -> list[Spec]:
    on = {
        ("--epsilon", "budget"): args.epsilon,
        ("the clients", "clients"): clients,
        ("--teacher", "teacher"): args.teacher,
    }
    return [Spec(name=name, slot="task", has={trait}) for (name, trait), value in on.items() if value]


def backbone_spec(pretrained: Pretrained) -> Spec:
    family = pretrained.family
    has = {
        "transformer": True,
        "encoder_decoder": pretrained.config.is_encoder_decoder,
        "layers": family.stacks,
        "attention_scores": family.stacks and family.packed,
        "encoder": family.packed and pretrained.language_model == "masked",
        "nli": "entailment" in map(str.casefold, pretrained.labels),
    }
    return Spec(
        name=pretrained.config.model_type, slot="backbone", has={trait for trait in has if has[trait]}
    )
