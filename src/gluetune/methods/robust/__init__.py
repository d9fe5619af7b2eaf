"""Loss terms that make fine-tuning more robust."""

from typing import Literal

from pydantic import Field

from gluetune.recipes.spec import Options, Spec
from gluetune.recipes.stages import StagedOptions


class SmartOptions(Options):
    form: Literal["scaled", "paper", "code"] = "scaled"
    """`scaled` sizes the perturbation by the embeddings; `paper` and `code` are the authors' two forms."""
    radius: float = Field(0.01, gt=0)
    """In the `scaled` form, the largest perturbation as a fraction of the embeddings' RMS."""
    smoothness: float = Field(1.0, ge=0)
    """λ, the weight of the adversarial term."""
    proximity: float = Field(1.0, ge=0)
    """μ, the weight of the term that keeps answers near those of the averaged weights."""


class R3fOptions(Options):
    form: Literal["scaled", "code"] = "scaled"
    """`scaled` sizes Gaussian noise by the embeddings; `code` is the authors' uniform ±1e-5."""
    noise: float = Field(0.1, gt=0)
    """In the `scaled` form, the noise's standard deviation as a fraction of the embeddings' RMS."""
    smoothness: float = Field(1.0, ge=0)
    """λ, the weight of the divergence between the clean and the noisy answers."""


class AsaOptions(Options):
    tau: float = Field(0.5, ge=0)
    """τ, the penalty on masking. The higher it is, the fewer attention links the adversary masks."""


class SubRegWeighOptions(StagedOptions):
    draws: int = Field(500, ge=1)
    """N, the tokenisations drawn of each text."""
    kept: int = Field(10, ge=1)
    """K, how many of those tokenisations the scout model classifies."""
    dropout: float = Field(0.1, gt=0, lt=1)
    """The probability of skipping a BPE merge, or a longest match in other vocabularies."""
    floor: float = Field(1 / 3, ge=0, le=1)
    """The least weight of a row."""


SPECS = (
    Spec(
        name="smart",
        slot="term",
        summary="Keep answers steady under adversarial perturbation, and near those of recent weights.",
        build="gluetune.methods.robust.perturbation:Smart",
        options=SmartOptions,
        has={"part_state"},
        needs={"gradients", "layers"},
        bars={"reduced_precision": "rounding would change more than its perturbation does"},
        paper="https://arxiv.org/abs/1911.03437",
    ),
    Spec(
        name="r3f",
        slot="term",
        summary="Keep answers steady under noise in the embeddings: smart without its ascent or its anchor.",
        build="gluetune.methods.robust.perturbation:R3f",
        options=R3fOptions,
        needs={"gradients", "layers"},
        paper="https://arxiv.org/abs/2008.03156",
    ),
    Spec(
        name="asa",
        slot="term",
        summary="Keep answers steady when an adversary masks links of the attention.",
        build="gluetune.methods.robust.asa:Asa",
        options=AsaOptions,
        needs={"gradients", "attention_scores"},
        # Clipping is off, because the adversaries' gradients would make up nearly all of the norm.
        settings={"adamw": {"clip": 0}},
        paper="https://arxiv.org/abs/2206.12608",
    ),
    Spec(
        name="subregweigh",
        slot="term",
        summary="Down-weight a row when a scout model, given other tokenisations of it, misses its label.",
        build="gluetune.methods.robust.subregweigh:SubRegWeigh",
        rows="gluetune.methods.robust.subregweigh:weight_rows",
        options=SubRegWeighOptions,
        has={"data_state"},
        needs={"updates", "transformer", "head", "linear_head", "one_class"},
        bars={"several_tasks": "it has one scout"},
        paper="https://arxiv.org/abs/2409.06216",
    ),
)
