"""From a recipe to a model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Backbone, BatchSampler, Lesson, Step
from gluetune.core.model import BACKBONE, Model
from gluetune.core.seeds import derive, seeded
from gluetune.methods import registry
from gluetune.methods.basic import LAST_BLOCK
from gluetune.recipes.arguments import validated
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.spec import TRAINING_ONLY, Options, Slot, Spec
from gluetune.runs.folder import damaged
from gluetune.tasks.task import Example, Task


def pieces(recipe: Recipe, slot: Slot) -> Iterator[tuple[Spec, Options]]:
    for name, options in recipe.pieces.get(slot, {}).items():
        spec = registry.find(name)
        yield spec, validated(spec.options, options, piece=name)


def assemble(
    recipe: Recipe, task: Task, pretrained: Pretrained | None, further: Sequence[Task] = ()
) -> Model:
    """The model that predicts, at its initial weights and on the CPU, so that a seed means one thing."""
    ((spec, options),) = pieces(recipe, "readout")
    readouts = [spec.make(options, own, pretrained, recipe.max_length) for own in (task, *further)]
    with seeded(derive(recipe.seed, "backbone")):
        backbone = _small_model(recipe, task) or readouts[0].load_backbone()
        for readout in readouts:
            readout.attach(backbone)
    backbone.skips_unread_tokens = LAST_BLOCK.name in recipe.pieces.get("shortcut", {})
    model = Model(backbone, *readouts, bf16=recipe.precision == "bf16")
    _attach(model, recipe, "part")
    if recipe.recompute:
        backbone.recompute_activations()
    return model


def _small_model(recipe: Recipe, task: Task) -> Backbone | None:
    for (spec, options), (_, vectors) in zip(
        pieces(recipe, "backbone"), pieces(recipe, "vectors"), strict=True
    ):
        return spec.make(options, vectors, task)
    return None


def equip_for_training(model: Model, recipe: Recipe, lesson: Lesson | None = None) -> Model:
    """Attach the parts that prediction does not need."""
    for slot in TRAINING_ONLY:
        _attach(model, recipe, slot)
        for name in recipe.pieces.get(slot, {}):
            if lesson:
                with seeded(derive(recipe.seed, name, "prepare")):
                    model.parts[name].prepare(model, lesson)
    return model


def for_prediction(model: Model, recipe: Recipe) -> dict[str, Tensor]:
    """The weights that a finished run keeps."""
    passing = {name for slot in TRAINING_ONLY for name in recipe.pieces.get(slot, {})}
    return {name: own for name, own in model.saved().items() if name.partition(".")[0] not in passing}


def _attach(model: Model, recipe: Recipe, slot: Slot) -> None:
    for spec, options in pieces(recipe, slot):
        with seeded(derive(recipe.seed, spec.name)):
            model.attach(spec.name, spec.make(options))


def place(model: Model, device: torch.device) -> Model:
    if model.bf16:
        model.backbone.narrow_frozen_weights()
    return model.to(device) if model.backbone.accelerated else model


def make_sampler(recipe: Recipe, examples: Sequence[Example]) -> BatchSampler:
    ((spec, options),) = pieces(recipe, "feed")
    return spec.make(options, examples, recipe.batch_size, recipe.seed)


def make_step(model: Model, recipe: Recipe) -> Step:
    ((spec, options),) = pieces(recipe, "step")
    step = spec.make(options, model.trained(), recipe.lr, recipe.seed)
    step.attach(model, recipe)
    return step


def clocks(recipe: Recipe, start: int = 0, stop: int | None = None) -> Iterator[Clock]:
    for step in range(start, recipe.steps if stop is None else min(stop, recipe.steps)):
        yield Clock(step, recipe.steps, recipe.steps_per_epoch, recipe.local_steps)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise damaged(path, "it is missing or cannot be read") from error


def load_weights(model: Model, path: Path) -> None:
    """Give `model` a run's weights, all of which it must need, and which must be all that it needs."""
    saved = read_tensors(path)
    if lacking := model.saved().keys() - saved.keys():
        raise damaged(path, f"it lacks {min(lacking)}")
    try:
        model.restore(saved)
    except (KeyError, ValueError) as error:
        raise damaged(path, f"it does not fit the model ({error})") from error


def backbone_only(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(BACKBONE)}
