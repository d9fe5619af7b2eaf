"""Declarations of the default components: the readouts, full fine-tuning, the batch samplers and AdamW."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from gluetune.readouts.options import EntailmentOptions, HeadOptions, PromptedOptions
from gluetune.recipes.spec import UNLESS_NONE, Options, Rate, Several, Spec

_OPTIMISERS_WITH = {"betas": ("adamw", "adamax"), "eps": ("adamw", "adamax", "adagrad", "adadelta")}


class OptimizerOptions(Options):
    """The options that every `OptimizerStep` has."""

    weight_decay: float = Field(0.01, ge=0)
    """The weight decay, which applies to matrices and not to biases or norms."""
    warmup: float = Field(0.06, ge=0, le=1)
    """The fraction of the steps over which the learning rate rises from zero."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """After the warm-up, the learning rate falls to zero along a line or half a cosine, or stays."""
    clip: float = Field(1.0, ge=0)
    """The largest norm of the whole gradient. 0 turns clipping off."""


class AdamWOptions(OptimizerOptions):
    """The options that `--set adamw.KEY=VALUE` changes."""

    optimiser: Literal["adamw", "adamax", "sgd", "adagrad", "adadelta"] = "adamw"
    """The update rule. The last three, which older and federated papers use, need their own --lr."""
    betas: Annotated[Several[Annotated[float, Field(ge=0, lt=1)]] | None, UNLESS_NONE] = None
    """The decay rates of Adam's two moments. By default, 0.9,0.999."""
    eps: Annotated[float | None, Field(gt=0), UNLESS_NONE] = None
    """What is added to the update's denominator. By default torch's, which is 1e-8 for Adam."""

    @field_validator("betas", mode="before")
    @staticmethod
    def _without_brackets(value: Any) -> Any:
        return value.strip("()[] ") if isinstance(value, str) else value

    @field_validator("betas", "eps")
    @staticmethod
    def _fits_the_optimiser(value: Any, info: ValidationInfo) -> Any:
        name, optimiser = str(info.field_name), info.data.get("optimiser", "adamw")
        if value is not None and optimiser not in _OPTIMISERS_WITH[name]:
            raise ValueError(f"{optimiser} has no {name}")
        if isinstance(value, tuple) and len(value) != 2:
            raise ValueError("give two numbers, as in 0.9,0.98")
        return value


class MixtureOptions(Options):
    """The options that `--set mixture.KEY=VALUE` changes."""

    sampling: Literal["size", "even", "temperature"] = "size"
    """A task's chance is its size, the same for all, or its size to the power 1 / temperature."""
    temperature: float = Field(2.0, gt=0)
    """For `temperature` sampling. The higher, the more even the tasks' chances."""
    cap: int = Field(2**19, ge=1)
    """A task with more rows counts as this large."""
    batches: Literal["single", "several", "mixed"] = "single"
    """A step's rows are from one task, split evenly among two or more drawn tasks, or drawn row by row."""


SPECS = (
    Spec(
        name="head",
        slot="readout",
        summary="A new classification head. The default, except on T5.",
        build="gluetune.readouts.head:Head",
        options=HeadOptions,
        adapt="gluetune.readouts.head:follow_model",
        has={"linear_head", "head"},
    ),
    Spec(
        name="prompted",
        slot="readout",
        summary="Answer in words through the pretrained LM head: a cloze, or the likeliest candidate.",
        build="gluetune.readouts.prompted:prompted",
        options=PromptedOptions,
        stored_defaults={"special_tokens": False, "chat": "off"},
        has={"pretrained_answers", "task_wording"},
        for_any_task={"targets"},
    ),
    Spec(
        name="entailment",
        slot="readout",
        summary="Ask a natural language inference model whether the text supports each class's name.",
        build="gluetune.readouts.entailment:Entailment",
        options=EntailmentOptions,
        stored_defaults={"special_tokens": False},
        has={"pretrained_answers"},
        needs={"nli", "classes"},
        paper="https://arxiv.org/abs/1909.00161",
    ),
    Spec(
        name="shuffled",
        slot="feed",
        summary="Every row once per epoch, in a new order each time. The default.",
        build="gluetune.methods.basic.samplers:shuffled",
    ),
    Spec(
        name="mixture",
        slot="feed",
        summary="Draws among the tasks of a joint run. The default there.",
        build="gluetune.methods.basic.samplers:mixture",
        options=MixtureOptions,
        switched_on_by="several_tasks",
    ),
    Spec(
        name="full",
        slot="part",
        summary="Train every weight.",
        build="gluetune.methods.basic.full:Full",
        has={"trains", "trains_backbone"},
        needs={"updates"},
        bars={
            "frozen_backbone": "one trains the backbone and the other freezes it",
            "integer_products": "only frozen layers can multiply in int8, as those of lora or adapter do",
        },
        rates={"adamw": Rate(3e-5, power=2, text_to_text=3e-4)},
    ),
    Spec(
        name="adamw",
        slot="step",
        summary="Backpropagation with AdamW. The default.",
        build="gluetune.methods.basic.adamw:AdamW",
        options=AdamWOptions,
        has={"gradients", "updates"},
        needs={"trains"},
        rate_factor=1.0,
        paper="https://arxiv.org/abs/1711.05101",
    ),
    Spec(
        name="zero-shot",
        slot="step",
        summary="Train nothing: answer a prompt or, with an inference model, judge the class names.",
        has={"no_training"},
        needs={"pretrained_answers"},
        bars={"trains": "it trains nothing"},
        prefers=("entailment", "prompted"),
        steps=0,
    ),
    Spec(
        name="no-steps",
        slot="step",
        summary="No updates: the step of methods that solve for their weights.",
        needs={"solves"},
        bars={"trains": "it trains nothing"},
        steps=0,
    ),
)

BF16 = Spec(name="--precision bf16", slot="shortcut", has={"reduced_precision"})
INT8 = Spec(
    name="--precision int8",
    slot="shortcut",
    has={"reduced_precision", "integer_products"},
    needs={"layers"},
    bars={"quantised": "a layer is quantised once"},
)
COMPILED = Spec(
    name="--compile",
    slot="shortcut",
    has={"compiled"},
    needs={"transformer"},
    bars={"integer_products": "their kernels cannot be traced"},
)
LAST_BLOCK = Spec(name="last-block", slot="shortcut", has={"skips_tokens"})
#: The components that stand for the formats other than fp32.
REDUCED = {"bf16": BF16, "int8": INT8}
QUANTIZED = Spec(
    name="--quantize",
    slot="shortcut",
    needs={"transformer"},
    bars={
        "trains_backbone": "quantised weights are frozen, so train something beside them, such as lora",
        "quantised": "a layer is quantised once",
        "integer_products": "one saves memory and the other time, by keeping a second copy of the weights",
    },
)
