"""Steps that estimate a slope from forward passes, for models too large to backpropagate through."""

from pydantic import Field

from gluetune.recipes.spec import Options, Rate, Spec


class MezoOptions(Options):
    scale: float = Field(1e-3, gt=0)
    """ε, the size of each probe."""
    weight_decay: float = Field(0.0, ge=0)
    """Applied to matrices, and not to biases or norms."""


SPECS = (
    Spec(
        name="mezo",
        slot="step",
        summary="Two forward passes a step and no gradients, in little more memory than inference.",
        build="gluetune.methods.forward_only.mezo:Mezo",
        options=MezoOptions,
        has={"updates"},
        needs={"trains"},
        bars={"reduced_precision": "bf16 rounds away the difference between its two losses"},
        prefers=("prompted",),
        rates={"full": Rate(2e-6, power=2), "lora": Rate(1e-4, power=1)},
        steps=2000,
        paper="https://arxiv.org/abs/2305.17333",
    ),
)
