"""Zeroth-order methods, which learn from forward passes alone when backpropagation would not fit."""

import math
from typing import Any, Literal

from pydantic import Field

from gluetune.recipes.spec import Options, Spec


class ZerothOrderOptions(Options):
    """The options that every zeroth-order step has."""

    scale: float = Field(1e-3, gt=0)
    """ε, the size of each random perturbation of the weights (a probe)."""
    objective: Literal["loss", "metric"] = "loss"
    """`metric` optimises the run's own score on each batch, although it has no gradient."""
    keep_noise: bool = False
    """Draw each direction once a step and keep it, which is faster and costs a copy of the trained values."""
    half: bool | None = None
    """Train a 16-bit checkpoint's matrices in 16 bits. Unless given, only from 800M parameters."""


class MezoOptions(ZerothOrderOptions):
    """The options that `--set mezo.KEY=VALUE` changes."""

    weight_decay: float = Field(0.0, ge=0)
    """The weight decay, which applies to matrices and not to biases or norms."""


class LozoOptions(MezoOptions):
    """The options that `--set lozo.KEY=VALUE` changes."""

    rank: int = Field(2, ge=1)
    """The rank of each matrix's probe."""
    interval: int = Field(50, ge=1)
    """ν, the steps for which a subspace is held."""


class LozoMOptions(LozoOptions):
    """The options that `--set lozo-m.KEY=VALUE` changes."""

    momentum: float = Field(0.9, ge=0, lt=1)
    """The fraction of the momentum that a step keeps."""


class HizooOptions(MezoOptions):
    """The options that `--set hizoo.KEY=VALUE` changes."""

    smoothing: float = Field(1e-8, ge=0, lt=1)
    """α, the weight of each step's curvature in the running estimate. At 0 this is mezo."""


class ConmezoOptions(ZerothOrderOptions):
    """The options that `--set conmezo.KEY=VALUE` changes."""

    angle: float = Field(1.35, ge=0, le=math.pi / 2)
    """φ, the cone's half-angle in radians. At π/2 this is mezo."""
    momentum: float = Field(0.99, ge=0, lt=1)
    """The fraction of the momentum that a step keeps."""
    warmup: float = Field(0.1, ge=0, le=1)
    """The fraction of the steps over which the momentum rises from 0.1."""


class AgzoOptions(ZerothOrderOptions):
    """The options that `--set agzo.KEY=VALUE` changes."""

    scale: float = Field(1e-4, gt=0)
    """ε, the size of each random perturbation of the weights (a probe)."""
    rank: int = Field(1, ge=1)
    """How many directions of a layer's inputs its probe may use."""
    iterations: int = Field(3, ge=0)
    """The steps of power iteration that find a layer's strongest inputs."""
    difference: Literal["one-sided", "central"] = "one-sided"
    """`central` costs a third pass, and cancels the curvature."""


class FzooOptions(ZerothOrderOptions):
    """The options that `--set fzoo.KEY=VALUE` changes."""

    scale: float = Field(1e-4, gt=0)
    """ε, the size of each random perturbation of the weights (a probe)."""
    directions: int = Field(8, ge=2)
    """N, the number of probes. A step makes N + 1 forward passes."""


class IclOptions(Options):
    """The options that `--set icl.KEY=VALUE` changes."""

    demonstrations: int = Field(32, ge=0)
    """How many labelled training rows go before each row. --seed draws them."""
    separator: str = "\n\n"
    """Goes between the demonstrations."""


def _half_if_large(options: ZerothOrderOptions, pretrained: Any) -> tuple[dict[str, bool], None]:
    return {"half": True} if options.half is None and pretrained.is_large else {}, None


def _step(
    name: str,
    build: str,
    options: type[Options],
    arxiv: str,
    summary: str,
    steps: int = 2000,
    copies: int = 0,
) -> Spec:
    """Return the `Spec` of a zeroth-order step, whose `build` is `module:Class` within this package."""
    return Spec(
        name=name,
        slot="step",
        summary=summary,
        build=f"{__name__}.{build}",
        options=options,
        adapt=_half_if_large,
        has={"updates", "measured_rate"},
        needs={"trains"},
        bars={
            "reduced_precision": "rounding would hide the differences between its losses",
            "compiled": "it perturbs each weight as that is used",
        },
        prefers=("prompted",),
        steps=steps,
        copies=copies,
        paper=f"https://arxiv.org/abs/{arxiv}",
    )


SPECS = (
    _step(
        "mezo",
        "mezo:Mezo",
        MezoOptions,
        "2305.17333",
        "Zeroth-order SGD: two forward passes a step, in little more memory than inference.",
    ),
    _step(
        "lozo",
        "lozo:Lozo",
        LozoOptions,
        "2410.07698",
        "mezo along low-rank directions, which cost next to nothing to draw.",
    ),
    _step("lozo-m", "lozo:LozoM", LozoMOptions, "2410.07698", "lozo with a low-rank momentum."),
    _step(
        "hizoo",
        "hizoo:Hizoo",
        HizooOptions,
        "2402.15173",
        "mezo scaled by an estimate of the curvature: three passes, and a copy of the trained values.",
        copies=1,
    ),
    _step(
        "conmezo",
        "conmezo:Conmezo",
        ConmezoOptions,
        "2511.02757",
        "mezo that probes in a cone around its momentum, for a copy of the trained values.",
        copies=1,
    ),
    _step(
        "agzo",
        "agzo:Agzo",
        AgzoOptions,
        "2601.17261",
        "Zeroth-order SGD that probes each linear layer along its strongest inputs.",
    ),
    _step(
        "fzoo",
        "fzoo:Fzoo",
        FzooOptions,
        "2506.09034",
        "Zeroth-order SGD with several ±1 probes a step, normalised by the spread of their losses.",
        steps=500,
    ),
    Spec(
        name="icl",
        slot="part",
        summary="In-context learning: train nothing, and put labelled rows in front of the prompt.",
        build=f"{__name__}.icl:InContext",
        options=IclOptions,
        has={"data_state"},
        bars={"updates": "it trains nothing", "several_tasks": "its demonstrations are of one task"},
        includes=("prompted", "zero-shot"),
        paper="https://arxiv.org/abs/2005.14165",
    ),
)
