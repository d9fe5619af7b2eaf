"""Filling in what a request leaves open, to suit the model, the data and the machine."""

import math
from collections.abc import Sequence

import torch

from gluetune.analysis.language import is_english
from gluetune.backbones.families import Family
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast
from gluetune.errors import UsageError
from gluetune.methods import catalog, plan
from gluetune.methods.basic import BF16, LAST_BLOCK
from gluetune.privacy.accounts import settle_delta
from gluetune.recipes.recipe import Budget, Recipe
from gluetune.recipes.request import Request
from gluetune.recipes.resolve import resolve, traits
from gluetune.recipes.spec import Spec, imported
from gluetune.tasks.task import Example, Task

_LANGUAGE_MODEL = "distilbert/distilroberta-base"
_MULTILINGUAL_LANGUAGE_MODEL = "FacebookAI/xlm-roberta-base"
_INFERENCE_MODEL = "facebook/bart-large-mnli"
#: By whether the text is English: sentence encoders, each with its relative cost per token.
SENTENCE_ENCODERS = {
    True: {"sentence-transformers/all-MiniLM-L6-v2": 1.0, "sentence-transformers/all-mpnet-base-v2": 7.5},
    False: {
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": 2.0,
        "sentence-transformers/paraphrase-multilingual-mpnet-base-v2": 7.5,
    },
}
_MAX_LENGTH = 512
_WIDEST_TRAINED_FULLY = 768
_SMALL_BATCH, _LARGE_BATCH, _ROWS_FOR_LARGE_BATCH = 16, 32, 10_000
# A small model's step is mostly the update of its table of words, whatever the batch.
_WORD_BATCH_FACTOR = 2
_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 20, 250
_LOCAL_STEPS = 10
_PRIVATE_STEPS, _PRIVATE_EPOCHS, _LARGEST_PRIVATE_BATCH = 256, 4, 2048
_LARGEST_PRIVATE_BOOST = 2.0
_KIND_TRAITS = {
    "class": {"shared_answers", "classes", "one_class"},
    "multilabel": {"shared_answers", "classes"},
    "number": {"shared_answers"},
}


def find_pretrained(request: Request, task: Task, examples: Sequence[Example]) -> Pretrained | None:
    """The model that was named, or else one that suits the method and the language."""
    named = _named(request)
    if catalog.small_model(request.model):
        return None
    specs = plan.completed(named, [_task_spec([task])])
    names = {spec.name for spec in specs}
    if "own_backbone" in traits(named):
        if request.model:
            raise UsageError("bad_combination", f"{request.method} uses no pretrained model. Drop --model.")
        return None
    if request.model:
        model = request.model
    elif "probe" in names:
        model = next(iter(SENTENCE_ENCODERS[is_english(examples)]))
    elif "nli" in _needs(specs) or (request.method == "zero-shot" and task.columns):
        model = _INFERENCE_MODEL  # A table's class names are rarely the single words that a cloze needs.
    else:
        model = _LANGUAGE_MODEL if is_english(examples) else _MULTILINGUAL_LANGUAGE_MODEL
    return Pretrained.find(model, **request.permissions)


def make_recipe(
    request: Request,
    task: Task,
    rows: int,
    pretrained: Pretrained | None,
    device: torch.device,
    *,
    further: Sequence[Task] = (),
    clients: int = 0,
) -> Recipe:
    """`rows` are those of all the tasks, or of all the `clients`."""
    named, tasks = _named(request), [task, *further]
    small = catalog.small_model(request.model)
    width, family = (pretrained.width, pretrained.family) if pretrained else (1, Family())
    context = [
        _task_spec(tasks),
        *_switches(request, clients),
        *([_backbone_spec(pretrained)] if pretrained else []),
    ]
    in_words = (
        family.text_to_text
        and all("seq2seq" in own.prompts for own in tasks)
        and "linear_head" not in _needs(named)
    )
    large = width > _WIDEST_TRAINED_FULLY and not named
    sparing = large or request.epsilon or clients  # Noise and uploads both grow with the trained values.
    chosen = plan.completed(
        plan.requested(request, tasks=len(tasks), federated=bool(clients)),
        context,
        readout="prompted" if in_words else "head",
        part="lora" if sparing and family.stacks else "full",
    )
    demanded = [BF16] if request.precision == "bf16" else []
    offered = [BF16] if request.precision == "auto" and pretrained and bf16_is_fast(device) else []
    specs = resolve([*context, *chosen, *demanded], [LAST_BLOCK, *offered])
    pieces = plan.configured([spec for spec in specs if spec not in (*context, BF16)], request.options)
    for spec in specs:
        if spec.check and pretrained:
            spec.check(spec.options(**pieces[spec.slot][spec.name]), pretrained.config)
        if spec.settle:
            own = pieces[spec.slot][spec.name]
            own |= imported(spec.settle)(spec.options(**own))
    longest = request.max_length
    if small:
        own_limit = pieces["backbone"][small.name].get("length", longest or _MAX_LENGTH)
        longest = min(longest or own_limit, own_limit)
    held = rows / max(1, clients)
    batch_size = request.batch_size or _batch_size(request, held, specs)
    if request.epsilon:
        batch_size = min(batch_size, rows)
    # A client that is drawn for a share of the rounds needs that many more of them to see its rows once.
    per_epoch = math.ceil(held / batch_size / pieces.get("course", {}).get("federation", {}).get("share", 1))
    local_steps = request.local_steps or _LOCAL_STEPS
    steps = _steps(request, specs, per_epoch, local_steps, held / max(1, len(task.classes)))
    if clients and steps % local_steps:
        local_steps = min(local_steps, steps)
        steps = math.ceil(steps / local_steps) * local_steps
    rate = request.lr
    if rate is None:
        rate = plan.default_rate(specs, width, text_to_text=family.text_to_text)
        if request.epsilon and steps:
            rate = _private_rate(rate, steps)
    return Recipe(
        model=pretrained.id if pretrained else small and small.name,
        method=plan.spelled(named or [spec for spec in specs if spec.slot == "part"]),
        pieces=pieces,
        seed=request.seed,
        data_seed=request.data_seed,
        steps=steps,
        steps_per_epoch=per_epoch,
        local_steps=local_steps,
        lr=rate,
        batch_size=batch_size,
        micro_batch_size=request.micro_batch_size,
        max_length=max_length(longest, pretrained),
        precision="bf16" if BF16 in specs else "fp32",
        recompute=request.recompute,
        select_on=request.select_on,
        privacy=Budget(epsilon=request.epsilon, delta=settle_delta(request.delta, rows))
        if request.epsilon
        else None,
        metric=request.metric,
        plugins=request.plugin,
    )


def max_length(asked: int | None, pretrained: Pretrained | None) -> int | None:
    if pretrained is None:
        return asked
    longest = pretrained.longest_line
    if asked and longest and asked > longest:
        raise UsageError(
            "bad_option", f"--max-length is {asked}, and {pretrained.id} reads at most {longest} tokens."
        )
    return asked or min(longest or _MAX_LENGTH, _MAX_LENGTH)


def _named(request: Request) -> list[Spec]:
    return catalog.parse(request.method) if request.method else []


def _needs(specs: Sequence[Spec]) -> set[str]:
    return {trait for spec in specs for trait in spec.needs}


def _task_spec(tasks: Sequence[Task]) -> Spec:
    shared = set.intersection(*(_KIND_TRAITS.get(task.kind, set()) for task in tasks))
    several = {"several_tasks"} if len(tasks) > 1 else set()
    return Spec(name=" and ".join(task.name for task in tasks), slot="task", has=shared | several)


def _switches(request: Request, clients: int) -> list[Spec]:
    on = {
        ("--epsilon", "budget"): request.epsilon,
        ("the clients", "clients"): clients,
        ("--teacher", "teacher"): request.teacher,
    }
    return [Spec(name=name, slot="task", has={trait}) for (name, trait), value in on.items() if value]


def _batch_size(request: Request, rows: float, specs: Sequence[Spec]) -> int:
    if request.epsilon:  # Noise is added once per step, so a run takes few steps on large batches.
        wanted = rows * (request.epochs or _PRIVATE_EPOCHS) / _PRIVATE_STEPS
        return min(max(2 ** round(math.log2(wanted)), _LARGE_BATCH), _LARGEST_PRIVATE_BATCH)
    usual = _LARGE_BATCH if rows >= _ROWS_FOR_LARGE_BATCH else _SMALL_BATCH
    return usual * (_WORD_BATCH_FACTOR if "words" in traits(specs) else 1)


def _private_rate(usual: float, steps: int) -> float:
    """Noise walks the weights away by the rate times √steps, so a longer run gets a lower rate."""
    return float(f"{usual * min(math.sqrt(_PRIVATE_STEPS / steps), _LARGEST_PRIVATE_BOOST):.2g}")


def _backbone_spec(pretrained: Pretrained) -> Spec:
    family = pretrained.family
    has = {
        "transformer": True,
        "encoder_decoder": pretrained.config.is_encoder_decoder,
        "sites": family.stacks,
        "scores": family.stacks and family.packed,
        "encoder": family.packed and pretrained.language_model == "masked",
        "nli": "entailment" in map(str.casefold, pretrained.labels),
    }
    return Spec(
        name=pretrained.config.model_type, slot="backbone", has={trait for trait in has if has[trait]}
    )


def _steps(
    request: Request, specs: Sequence[Spec], steps_per_epoch: int, local_steps: int, rows_per_class: float
) -> int:
    step = plan.step_of(specs)
    if step.steps == 0:
        return 0
    if request.steps is not None:
        return request.steps
    if request.rounds is not None:
        return request.rounds * local_steps
    if request.epochs is not None:
        return math.ceil(request.epochs * steps_per_epoch)
    if step.steps is not None:
        return step.steps
    if epochs := [spec.epochs(rows_per_class) for spec in specs if spec.epochs]:
        return math.ceil(max(epochs) * steps_per_epoch)
    # Three passes over a few hundred rows would end before a new head has learned.
    return steps_per_epoch * min(max(_EPOCHS, math.ceil(_ENOUGH_STEPS / steps_per_epoch)), _MOST_EPOCHS)
