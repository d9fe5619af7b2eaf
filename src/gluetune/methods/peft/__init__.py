"""Parameter-efficient methods: the backbone stays frozen and something small trains."""

from typing import Literal

from pydantic import Field

from gluetune.recipes.spec import Options, Rate, Several, Spec

LinearSite = Literal["query", "key", "value", "attention_out", "ffn_in", "ffn_gate", "ffn_out"]


class LoraOptions(Options):
    rank: int = Field(8, ge=1)
    alpha: float = Field(16.0, gt=0)
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On the update's input."""
    sites: Several[LinearSite] = Field(("query", "value"), min_length=1)
    """The linear layers that get an update, in every block."""


SPECS = (
    Spec(
        name="lora",
        slot="part",
        summary="Train a low-rank update beside the frozen query and value projections.",
        build="gluetune.methods.peft.lora:Lora",
        options=LoraOptions,
        has={"trains", "frozen_backbone"},
        needs={"sites", "updates"},
        rates={"adamw": Rate(5e-4, power=1, text_to_text=1e-3)},
        paper="https://arxiv.org/abs/2106.09685",
    ),
)
