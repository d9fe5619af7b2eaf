"""Filling in what a request leaves open, to suit the model, the data and the machine."""

import math
from collections.abc import Sequence

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast
from gluetune.errors import UsageError
from gluetune.methods import plan
from gluetune.methods.basic import BF16, LAST_BLOCK
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Request
from gluetune.recipes.resolve import resolve
from gluetune.recipes.spec import Spec
from gluetune.tasks.task import Task

MODEL = "distilbert/distilroberta-base"
_MAX_LENGTH = 512
_WIDEST_TRAINED_FULLY = 768
_SMALL_BATCH, _LARGE_BATCH, _ROWS_FOR_LARGE_BATCH = 16, 32, 10_000
_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 20, 250


def make_recipe(
    request: Request,
    named: Sequence[Spec],
    task: Task,
    rows: int,
    pretrained: Pretrained,
    device: torch.device,
) -> Recipe:
    family = pretrained.family
    in_words = family.text_to_text and "seq2seq" in task.prompts
    large = pretrained.width > _WIDEST_TRAINED_FULLY and family.stacks and not named
    chosen = plan.completed(
        named, readout="prompted" if in_words else "head", part="lora" if large else "full"
    )
    backbone = Spec(
        name=pretrained.config.model_type, slot="backbone", has={"sites"} if family.stacks else ()
    )
    demanded = [BF16] if request.precision == "bf16" else []
    offered = [BF16] if request.precision == "auto" and bf16_is_fast(device) else []
    specs = resolve([backbone, *chosen, *demanded], [LAST_BLOCK, *offered])
    batch_size = request.batch_size or (_LARGE_BATCH if rows >= _ROWS_FOR_LARGE_BATCH else _SMALL_BATCH)
    rate = request.lr
    if rate is None:
        rate = plan.default_rate(specs, pretrained.width, text_to_text=family.text_to_text)
    return Recipe(
        model=pretrained.id,
        method=plan.spelled(named or [spec for spec in specs if spec.slot == "part"]),
        pieces=plan.configured([spec for spec in specs if spec not in (backbone, BF16)], request.options),
        seed=request.seed,
        data_seed=request.data_seed,
        steps=_steps(request, specs, math.ceil(rows / batch_size)),
        lr=rate,
        batch_size=batch_size,
        micro_batch_size=request.micro_batch_size,
        max_length=max_length(request.max_length, pretrained),
        precision="bf16" if BF16 in specs else "fp32",
        recompute=request.recompute,
        select_on=request.select_on,
        metric=request.metric,
        plugins=request.plugin,
    )


def max_length(asked: int | None, pretrained: Pretrained) -> int:
    longest = pretrained.longest_line
    if asked and longest and asked > longest:
        raise UsageError(
            "bad_option", f"--max-length is {asked}, and {pretrained.id} reads at most {longest} tokens."
        )
    return asked or min(longest or _MAX_LENGTH, _MAX_LENGTH)


def _steps(request: Request, specs: Sequence[Spec], steps_per_epoch: int) -> int:
    (step,) = (spec for spec in specs if spec.slot == "step")
    if step.steps == 0:
        return 0
    if request.steps is not None:
        return request.steps
    if request.epochs is not None:
        return math.ceil(request.epochs * steps_per_epoch)
    if step.steps is not None:
        return step.steps
    # Three passes over a few hundred rows would end before a new head has learned.
    return steps_per_epoch * min(max(_EPOCHS, math.ceil(_ENOUGH_STEPS / steps_per_epoch)), _MOST_EPOCHS)
