"""Loss terms that make fine-tuning more robust."""

from typing import Literal

from pydantic import Field

from gluetune.recipes.spec import Options, Spec


class SmartOptions(Options):
    form: Literal["scaled", "paper", "code"] = "scaled"
    """`scaled` sizes the perturbation by the embeddings; `paper` and `code` are the authors' two forms."""
    radius: float = Field(0.01, gt=0)
    """In the `scaled` form, the largest perturbation as a share of the embeddings' RMS."""
    smoothness: float = Field(1.0, ge=0)
    """λ, the weight of the adversarial term."""
    proximity: float = Field(1.0, ge=0)
    """μ, the weight of the term that keeps answers near those of the averaged weights."""


SPECS = (
    Spec(
        name="smart",
        slot="term",
        summary="Keep answers smooth under an adversarial nudge, and near those of recent weights.",
        build="gluetune.methods.robust.smart:Smart",
        options=SmartOptions,
        has={"part_state"},
        needs={"gradients", "sites"},
        bars={"reduced_precision": "bf16 rounds by more than it perturbs"},
        paper="https://arxiv.org/abs/1911.03437",
    ),
)
