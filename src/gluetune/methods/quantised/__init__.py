"""Quantisation-aware training. The integers are simulated, so training is no faster."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from gluetune.recipes.spec import Options, Several, Spec
from gluetune.recipes.stages import StagedOptions

_HERE = "gluetune.methods.quantised"


class VectorwiseOptions(Options):
    layers: Literal["ffn", "all"] = "ffn"
    """The feed-forward networks' linear layers, or the attention's too."""
    outliers: float | None = Field(None, gt=0)
    """Inputs of this magnitude stay in floating point. LLM.int8() has 6."""


class QBertOptions(StagedOptions):
    bits: Several[Annotated[int, Field(ge=1, le=8)]] = Field((2, 4), min_length=2, max_length=2)
    """The bits per weight in the less sensitive half of the blocks, and in the other."""
    groups: int = Field(128, ge=1)
    """How many groups of a layer's outputs each have a separate range."""
    sample: float = Field(0.1, gt=0, le=1)
    """The fraction of the rows on which sensitivity is measured, in at most ten batches."""


class PsqOptions(Options):
    gradient_bits: int = Field(8, ge=2, le=16)
    """The bits to which each example's gradient at a layer's output is rounded."""


_BARS = {"quantised": "a layer is quantised once", "experts": "the experts' copies would not be quantised"}
_CUT = (
    "one starts from a fine-tuned run and the other from its teacher. Cut first, export that run with "
    "--format transformers, and give the export as --model"
)
_WITH_RANGES = {"quantised", "data_state"}
_quantiser = partial(Spec, slot="part", has=_WITH_RANGES, needs={"layers", "gradients"}, bars=_BARS, first=1)

SPECS = (
    _quantiser(
        name="int8-vectorwise",
        summary="Eight bits, with a scale for each token and for each row of weights.",
        build=f"{_HERE}.vectorwise:Vectorwise",
        options=VectorwiseOptions,
        has={"quantised"},
        paper="https://arxiv.org/abs/2208.07339",
    ),
    _quantiser(
        name="q8bert",
        summary="Eight bits, with one scale per tensor. It exports to ONNX with real integer products.",
        build=f"{_HERE}.q8bert:Q8Bert",
        to_integers=f"{_HERE}.q8bert:to_integers",
        paper="https://arxiv.org/abs/1910.06188",
    ),
    _quantiser(
        name="q-bert",
        summary="Two or four bits per weight, by how sharply the loss curves in each block.",
        build=f"{_HERE}.q_bert:QBert",
        stages=f"{_HERE}.q_bert:fine_tuned",
        options=QBertOptions,
        includes=("full",),
        paper="https://arxiv.org/abs/1909.05840",
        bars=_BARS | {"cut": _CUT},
    ),
    _quantiser(
        name="psq",
        summary="Eight bits in the backward pass too, with a range per row and random rounding.",
        build=f"{_HERE}.psq:Psq",
        options=PsqOptions,
        paper="https://arxiv.org/abs/2010.14298",
    ),
)
