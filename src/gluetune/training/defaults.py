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
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.request import Request
from gluetune.recipes.resolve import resolve, traits
from gluetune.recipes.spec import Spec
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
_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 3, 20, 250
_KIND_TRAITS = {
    "class": {"shared_answers", "classes", "one_class"},
    "multilabel": {"shared_answers", "classes"},
    "number": {"shared_answers"},
}


def find_pretrained(request: Request, task: Task, examples: Sequence[Example]) -> Pretrained | None:
    """The model that was named, or else one that suits the method and the language."""
    named = _named(request)
    names = {spec.name for spec in plan.completed(named, [_task_spec(task)])}
    if "own_backbone" in traits(named):
        if request.model:
            raise UsageError("bad_combination", f"{request.method} uses no pretrained model. Drop --model.")
        return None
    if request.model:
        model = request.model
    elif "probe" in names:
        model = next(iter(SENTENCE_ENCODERS[is_english(examples)]))
    elif "entailment" in names or (request.method == "zero-shot" and task.columns):
        model = _INFERENCE_MODEL  # A table's class names are rarely the single words that a cloze needs.
    else:
        model = _LANGUAGE_MODEL if is_english(examples) else _MULTILINGUAL_LANGUAGE_MODEL
    return Pretrained.find(model, **request.permissions)


def make_recipe(
    request: Request, task: Task, rows: int, pretrained: Pretrained | None, device: torch.device
) -> Recipe:
    named = _named(request)
    width, family = (pretrained.width, pretrained.family) if pretrained else (1, Family())
    context = [_task_spec(task), *([_backbone_spec(pretrained)] if pretrained else [])]
    in_words = family.text_to_text and "seq2seq" in task.prompts and "linear_head" not in _needs(named)
    large = width > _WIDEST_TRAINED_FULLY and family.stacks and not named
    chosen = plan.completed(
        named, context, readout="prompted" if in_words else "head", part="lora" if large else "full"
    )
    demanded = [BF16] if request.precision == "bf16" else []
    offered = [BF16] if request.precision == "auto" and pretrained and bf16_is_fast(device) else []
    specs = resolve([*context, *chosen, *demanded], [LAST_BLOCK, *offered])
    batch_size = request.batch_size or (_LARGE_BATCH if rows >= _ROWS_FOR_LARGE_BATCH else _SMALL_BATCH)
    rate = request.lr
    if rate is None:
        rate = plan.default_rate(specs, width, text_to_text=family.text_to_text)
    return Recipe(
        model=pretrained.id if pretrained else None,
        method=plan.spelled(named or [spec for spec in specs if spec.slot == "part"]),
        pieces=plan.configured([spec for spec in specs if spec not in (*context, BF16)], request.options),
        seed=request.seed,
        data_seed=request.data_seed,
        steps=_steps(request, plan.step_of(specs), math.ceil(rows / batch_size)),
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


def max_length(asked: int | None, pretrained: Pretrained | None) -> int | None:
    if pretrained is None:
        return None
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


def _task_spec(task: Task) -> Spec:
    return Spec(name=task.name, slot="task", has=_KIND_TRAITS.get(task.kind, ()))


def _backbone_spec(pretrained: Pretrained) -> Spec:
    has = {"sites": pretrained.family.stacks, "nli": "entailment" in map(str.casefold, pretrained.labels)}
    return Spec(
        name=pretrained.config.model_type, slot="backbone", has={trait for trait in has if has[trait]}
    )


def _steps(request: Request, step: Spec, steps_per_epoch: int) -> int:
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
