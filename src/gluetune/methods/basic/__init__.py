"""What a run uses unless it names something else."""

from typing import Literal

from pydantic import Field

from gluetune.readouts.options import HeadOptions, PromptedOptions
from gluetune.recipes.spec import Options, Rate, Spec


class AdamWOptions(Options):
    weight_decay: float = Field(0.01, ge=0)
    """Applied to matrices, and not to biases or norms."""
    warmup: float = Field(0.06, ge=0, le=1)
    """The share of the steps over which the rate rises from zero."""
    schedule: Literal["linear", "constant"] = "linear"
    """What the rate does after that."""
    clip: float = Field(1.0, ge=0)
    """The largest norm of the whole gradient. 0 turns clipping off."""


SPECS = (
    Spec(
        name="head",
        slot="readout",
        summary="A new classification head. The default, except on T5.",
        build="gluetune.readouts.head:Head",
        options=HeadOptions,
    ),
    Spec(
        name="prompted",
        slot="readout",
        summary="Answer in words through the pretrained LM head: a cloze, or the likeliest candidate.",
        build="gluetune.readouts.prompted:prompted",
        options=PromptedOptions,
        has={"lm_head"},
    ),
    Spec(
        name="full",
        slot="part",
        summary="Train every weight.",
        build="gluetune.methods.basic.full:Full",
        has={"trains"},
        needs={"updates"},
        bars={"frozen_backbone": "one trains the backbone and the other freezes it"},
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
        paper="https://arxiv.org/abs/1711.05101",
    ),
    Spec(
        name="zero-shot",
        slot="step",
        summary="Train nothing, and score the pretrained model's answers to a prompt.",
        needs={"lm_head"},
        bars={"trains": "it trains nothing"},
        prefers={"prompted"},
        steps=0,
    ),
)

BF16 = Spec(name="--precision bf16", slot="shortcut", has={"reduced_precision"})
LAST_BLOCK = Spec(name="last-block", slot="shortcut", has={"skips_tokens"})
