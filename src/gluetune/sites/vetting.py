"""What a site makes of a recipe that it has no reason to trust.

It never runs that recipe. It asks its own gluetune for one with the same method and options, so that every
rule of `train` applies, and goes on only if the two agree.
"""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import UsageError
from gluetune.methods.registry import BUILT_IN
from gluetune.pipeline.validate import validate_arguments
from gluetune.recipes.arguments import TrainArguments, validated
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.spec import Spec
from gluetune.sites.letters import Refusal
from gluetune.tasks.task import Task
from gluetune.training.defaults import make_recipe

_MOST = {
    "steps": 10**6,
    "local_steps": 10**4,
    "batch_size": 10**6,
    "max_length": 2**15,
    "steps_per_epoch": 10**10,
}
_MOST_ROUNDS = 10**5
_LARGEST_SIZE, _MOST_ITEMS, _LONGEST_TEXT = 1024, 1024, 2000
# Far enough inside float32 that neither a clipping bound nor its noise rounds away or overflows.
_SMALLEST, _LARGEST = 1e-12, 1e6
# Options that are wording. Any other free text might name a file, a model or a class to import.
_WORDING = {"head.separator", "prompted.template", "prompted.words", "entailment.hypothesis"}


def check_limits(recipe: Recipe) -> None:
    """What can be told without a model. The coordinator asks this too, to say why sites would refuse."""
    if recipe.plugins:
        raise Refusal("recipe", "Sites run no plug-ins.")
    for name, most in _MOST.items():
        if not 1 <= (value := getattr(recipe, name) or 0) <= most:
            raise Refusal("recipe", f"Sites take {name} from 1 to {most:,}, not {value:,}.")
    if recipe.steps > _MOST_ROUNDS * recipe.local_steps:
        raise Refusal("recipe", f"Sites take at most {_MOST_ROUNDS:,} rounds.")
    budget = {"epsilon": recipe.privacy.epsilon, "delta": recipe.privacy.delta} if recipe.privacy else {}
    for name, value in {"lr": recipe.lr, **budget}.items():
        if not _SMALLEST <= value <= _LARGEST:
            raise Refusal("recipe", f"Give --{name} from {_SMALLEST:g} to {_LARGEST:g}.")
    chosen = {name: options for own in recipe.pieces.values() for name, options in own.items()}
    for name in {*chosen, *recipe.method.split("+")} - {"last-block"}:
        if name not in BUILT_IN or BUILT_IN[name].stages:
            raise Refusal("recipe", f"Sites run only built-in methods of one stage, which {name} is not.")
        _check_options(BUILT_IN[name], chosen.get(name, {}))


def _check_options(spec: Spec, options: dict[str, Any]) -> None:
    try:
        checked = validated(spec.options, options, piece=spec.name)
    except UsageError as error:
        raise Refusal("recipe", error) from error
    for key, value in checked.model_dump(exclude_defaults=True).items():
        name, choices = f"{spec.name}.{key}", set(_choices(spec.options.model_fields[key].annotation))
        items = value if isinstance(value, tuple | list) else [value]
        if len(items) > _MOST_ITEMS or not all(_is_harmless(name, item, choices) for item in items):
            raise Refusal("recipe", f"Sites do not accept this value of {name}.")


def _is_harmless(name: str, value: object, choices: set[object]) -> bool:
    if isinstance(value, str):
        return value in choices or (name in _WORDING and len(value) <= _LONGEST_TEXT)
    if isinstance(value, float):
        return value == 0 or _SMALLEST <= abs(value) <= _LARGEST
    return value is None or (isinstance(value, int) and abs(value) <= _LARGEST_SIZE)


def _choices(annotation: Any) -> Iterator[object]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _choices(argument)


def rebuilt(
    sent: Recipe, task: Task, rows: int, pretrained: Pretrained, device: torch.device, sites: int
) -> Recipe:
    """Any noise multiplier in `sent` is dropped, and a private batch is no larger than the site's `rows`."""
    same = {"method", "seed", "steps", "local_steps", "lr", "batch_size", "micro_batch_size", "max_length"}
    given = sent.model_dump(include=same | {"precision", "recompute"})
    given["options"] = {name: own for slot in sent.pieces.values() for name, own in slot.items() if own}
    if sent.privacy:
        given |= {"epsilon": sent.privacy.epsilon, "delta": sent.privacy.delta}
    try:
        args = validated(TrainArguments, given)
        validate_arguments(args, [task.name], {"classes": task.classes, "kind": task.kind}, federated=True)
        recipe = make_recipe(args, task, rows, pretrained, device, clients=sites)
    except UsageError as error:
        raise Refusal("budget" if error.code == "bad_delta" else "recipe", error) from error
    if (recipe.pieces, recipe.steps, recipe.local_steps) != (sent.pieces, sent.steps, sent.local_steps):
        raise Refusal("recipe", f"It is not what this gluetune makes of {sent.method}.")
    if recipe.privacy and not pretrained.family.stacks:
        recipe.micro_batch_size = 1  # Nothing says that an unknown family keeps a batch's rows apart.
    return recipe.model_copy(update={"steps_per_epoch": sent.steps_per_epoch})
