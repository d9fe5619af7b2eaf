"""Making a recipe from the arguments of `train`, with defaults that suit the model, data and machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gluetune.errors import UsageError
from gluetune.methods import compose, registry
from gluetune.methods.basic import COMPILED, LAST_BLOCK, QUANTIZED, REDUCED
from gluetune.privacy.accounts import choose_delta
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Budget, Recipe
from gluetune.recipes.resolve import needs, resolve, traits
from gluetune.recipes.spec import Spec, imported
from gluetune.tasks.task import Task

if TYPE_CHECKING:  # A standalone method gets its recipe here too, and must not import torch.
    import torch

    from gluetune.backbones.pretrained import Pretrained

_MAX_LENGTH = 512
_WIDEST_TRAINED_FULLY = 768
_SMALL_BATCH, _LARGE_BATCH, _ROWS_FOR_LARGE_BATCH = 16, 32, 10_000
# A small model's step is mostly the update of its table of words, whatever the batch.
_WORD_BATCH_FACTOR, _HUGE_WORD_BATCH, _ROWS_FOR_HUGE_WORD_BATCH = 2, 128, 40_000
_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 20, 250
_LOCAL_STEPS = 10
_PRIVATE_STEPS, _PRIVATE_EPOCHS, _LARGEST_PRIVATE_BATCH = 256, 4, 2048
_LARGEST_PRIVATE_BOOST = 2.0
_KIND_TRAITS = {
    "class": {"shared_answers", "classes", "one_class"},
    "multilabel": {"shared_answers", "classes"},
    "number": {"shared_answers"},
}


def make_recipe(
    args: TrainArguments,
    task: Task,
    rows: int,
    pretrained: Pretrained | None,
    device: torch.device | None,
    *,
    extra_tasks: Sequence[Task] = (),
    clients: int = 0,
) -> Recipe:
    """Choose the components, batch size, step count and learning rate that `args` leaves open.

    Args:
        args: The validated arguments.
        task: The first task.
        rows: The number of training rows, over all tasks or over all federated clients.
        pretrained: The checkpoint, if the method uses one.
        device: The device, which decides whether bf16 or int8 is worth using. None means no torch.
        extra_tasks: The other tasks of a multi-task run.
        clients: The number of federated clients, or 0.
    """
    named, tasks = registry.parse(args.method), [task, *extra_tasks]
    small = registry.small_model(args.model)
    width = pretrained.width if pretrained else 1
    text_to_text = bool(pretrained and pretrained.family.text_to_text)
    context = [
        task_spec(tasks),
        *_option_specs(args, clients),
        *([_backbone_spec(pretrained)] if pretrained else []),
        *([QUANTIZED] if args.quantize else []),
    ]
    chosen = compose.completed(
        compose.requested(args, tasks=len(tasks), federated=bool(clients)),
        context,
        readout=default_readout(named, tasks, pretrained),
        part=_default_part(args, named, pretrained, clients),
    )
    demanded, offered = _precisions(args.precision, named, pretrained, device)
    demanded += [COMPILED] if args.compile else []
    specs = resolve([*context, *chosen, *demanded], [LAST_BLOCK, *offered])
    not_stored = (*context, *REDUCED.values(), COMPILED)
    pieces = compose.configured([spec for spec in specs if spec not in not_stored], args.options, context)
    longest = args.max_length
    for spec in specs:
        if spec.adapt and pretrained:
            options = pieces[spec.slot][spec.name]
            values, own_length = imported(spec.adapt)(spec.options(**options), pretrained)
            options |= values
            longest = longest or (
                own_length and min(own_length, pretrained.max_positions or own_length, _MAX_LENGTH)
            )
        if spec.check and pretrained:
            spec.check(spec.options(**pieces[spec.slot][spec.name]), pretrained.config)
        if spec.settle:
            options = pieces[spec.slot][spec.name]
            options |= imported(spec.settle)(spec.options(**options))
    if small:
        model_limit = pieces["backbone"][small.name].get("length", longest or _MAX_LENGTH)
        longest = min(longest or model_limit, model_limit)
    rows_per_client = rows / max(1, clients)
    batch_size = args.batch_size or _batch_size(args, rows_per_client, specs)
    one_release = "one_release" in traits(specs)
    if args.epsilon:
        batch_size = rows if one_release else min(batch_size, rows)
    # A client that is drawn for a share of the rounds needs that many more of them to see its rows once.
    per_epoch = math.ceil(
        rows_per_client / batch_size / pieces.get("course", {}).get("federation", {}).get("share", 1)
    )
    local_steps = args.local_steps or _LOCAL_STEPS
    steps = _steps(args, specs, per_epoch, local_steps, rows_per_client, len(task.classes))
    if clients and steps % local_steps:
        local_steps = min(local_steps, steps)
        steps = math.ceil(steps / local_steps) * local_steps
    rate = args.lr
    if rate is None:
        rate = compose.default_rate(specs, width, text_to_text=text_to_text)
        if args.epsilon and steps and not one_release:
            rate = _private_rate(rate, steps)
    return Recipe(
        model=pretrained.id if pretrained else small and small.name,
        method=compose.spelled(named or [spec for spec in specs if spec.slot == "part"]),
        pieces=pieces,
        seed=args.seed,
        data_seed=args.data_seed,
        steps=steps,
        steps_per_epoch=per_epoch,
        local_steps=local_steps,
        lr=rate,
        batch_size=batch_size,
        micro_batch_size=args.micro_batch_size,
        max_length=max_length(longest, pretrained),
        precision=next((name for name, spec in REDUCED.items() if spec in specs), "fp32"),
        quantize=args.quantize,
        recompute=args.recompute or _needs_checkpointing(args, specs, pretrained, device),
        compile=args.compile,
        select_on=args.select_on,
        select_every=args.select_every,
        early_stopping=args.early_stopping,
        privacy=Budget(epsilon=args.epsilon, delta=choose_delta(args.delta, rows)) if args.epsilon else None,
        metric=args.metric,
        plugins=args.plugin,
    )


def default_readout(named: Sequence[Spec], tasks: Sequence[Task], pretrained: Pretrained | None) -> str:
    """Return the name of the readout to use if the method names none."""
    text_to_text = pretrained and pretrained.family.text_to_text
    has_prompts = all("seq2seq" in task.prompts for task in tasks)
    return "prompted" if text_to_text and has_prompts and "linear_head" not in needs(named) else "head"


def _default_part(
    args: TrainArguments, named: Sequence[Spec], pretrained: Pretrained | None, clients: int
) -> str:
    """Return the name of the part that trains if the method names none."""
    if pretrained is None:
        return "full"
    # A zeroth-order method keeps no gradients, and its name alone means that it trains every weight.
    forward_only = any(spec.slot == "step" and "gradients" not in spec.has for spec in named)
    if args.quantize or (pretrained.is_large and not forward_only):
        return "lora"
    wide = pretrained.width > _WIDEST_TRAINED_FULLY and not named
    train_little = wide or args.epsilon or clients  # Noise and uploads both grow with the trained values.
    return "lora" if train_little and pretrained.family.stacks else "full"


def _precisions(
    asked: str, named: Sequence[Spec], pretrained: Pretrained | None, device: torch.device | None
) -> tuple[list[Spec], list[Spec]]:
    """Return the reduced format that the run must use, and the one that it may. Either list can be empty."""
    if device is None:
        return [spec for name, spec in REDUCED.items() if name == asked], []

    from gluetune.training import precision

    return precision.demanded(asked, device), precision.offered(asked, named, pretrained, device)


def _needs_checkpointing(
    args: TrainArguments, specs: Sequence[Spec], pretrained: Pretrained | None, device: torch.device | None
) -> bool:
    """Return whether to use gradient checkpointing unasked.

    A large model's activations would outweigh its weights, in a memory that other programs share.
    """
    if "recompute" in args.model_fields_set or "gradients" not in traits(specs):
        return False
    return bool(
        pretrained and device and device.type == "cpu" and pretrained.is_large and pretrained.has_blocks
    )


def max_length(asked: int | None, pretrained: Pretrained | None) -> int | None:
    """Return the length limit in tokens. Refuse one that is longer than the model can read."""
    if pretrained is None:
        return asked
    longest = pretrained.max_positions
    if asked and longest and asked > longest:
        raise UsageError(
            "bad_option", f"--max-length is {asked}, and {pretrained.id} reads at most {longest} tokens."
        )
    return asked or min(longest or _MAX_LENGTH, _MAX_LENGTH)


def _batch_size(args: TrainArguments, rows: float, specs: Sequence[Spec]) -> int:
    if args.epsilon:  # Noise is added once per step, so a run takes few steps on large batches.
        wanted = rows * (args.epochs or _PRIVATE_EPOCHS) / _PRIVATE_STEPS
        return min(max(2 ** round(math.log2(wanted)), _LARGE_BATCH), _LARGEST_PRIVATE_BATCH)
    if "words" in traits(specs) and rows >= _ROWS_FOR_HUGE_WORD_BATCH:
        return _HUGE_WORD_BATCH
    usual = _LARGE_BATCH if rows >= _ROWS_FOR_LARGE_BATCH else _SMALL_BATCH
    return usual * (_WORD_BATCH_FACTOR if "words" in traits(specs) else 1)


def _private_rate(usual: float, steps: int) -> float:
    """Scale the learning rate for DP-SGD, whose noise moves the weights by the rate times √steps."""
    return float(f"{usual * min(math.sqrt(_PRIVATE_STEPS / steps), _LARGEST_PRIVATE_BOOST):.2g}")


def _steps(
    args: TrainArguments,
    specs: Sequence[Spec],
    steps_per_epoch: int,
    local_steps: int,
    rows: float,
    classes: int,
) -> int:
    """Return the number of optimiser steps: the user's, else the method's, else a few epochs."""
    step = compose.step_of(specs)
    if step.steps == 0:
        return 0
    if args.steps is not None:
        return args.steps
    if args.rounds is not None:
        return args.rounds * local_steps
    if args.epochs is not None:
        return math.ceil(args.epochs * steps_per_epoch)
    if step.steps is not None:
        return step.steps
    if epochs := [spec.epochs(rows, classes) for spec in specs if spec.epochs]:
        return math.ceil(max(epochs) * steps_per_epoch)
    return steps_per_epoch * usual_epochs(steps_per_epoch)


def usual_epochs(steps_per_epoch: int) -> int:
    """Return 3, or more where three passes over a few hundred rows would end before a head has learned."""
    return min(max(_EPOCHS, math.ceil(_ENOUGH_STEPS / steps_per_epoch)), _MOST_EPOCHS)


def task_spec(tasks: Sequence[Task]) -> Spec:
    """Declare the traits that all the tasks share, so that methods can need or bar them."""
    shared = set.intersection(*(_KIND_TRAITS.get(task.kind, set()) for task in tasks))
    several = {"several_tasks"} if len(tasks) > 1 else set()
    text = set() if any(task.metrics for task in tasks) else {"plain_text"}
    return Spec(name=" and ".join(task.name for task in tasks), slot="task", has=shared | several | text)


def _option_specs(args: TrainArguments, clients: int) -> list[Spec]:
    """Declare the traits that come from options: a privacy budget, federated clients and a teacher."""
    on = {
        ("--epsilon", "budget"): args.epsilon,
        ("the clients", "clients"): clients,
        ("--teacher", "teacher"): args.teacher,
    }
    return [Spec(name=name, slot="task", has={trait}) for (name, trait), value in on.items() if value]


def _backbone_spec(pretrained: Pretrained) -> Spec:
    """Declare the traits of a pretrained model's family."""
    family = pretrained.family
    has = {
        "transformer": True,
        "encoder_decoder": pretrained.config.is_encoder_decoder,
        "layers": family.stacks,
        "attention_scores": family.has_scores,
        "encoder": family.packed and pretrained.language_model == "masked",
        "decoder": pretrained.language_model == "causal" and not family.looks_ahead,
        "nli": pretrained.learned_inference,
        "no_attention": any(kinds.keys() == {"ffn_in", "ffn_out"} for _, kinds in family.stacks.values()),
        "no_depths": not family.has_depths,
    }
    return Spec(
        name=pretrained.config.model_type, slot="backbone", has={trait for trait in has if has[trait]}
    )
