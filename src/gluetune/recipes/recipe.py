"""A run's settings with every default and measurement filled in."""

from typing import Any, Literal

from pydantic import BaseModel

from gluetune.recipes.spec import Slot

SelectOn = Literal["none", "holdout", "half", "validation"]


class Budget(BaseModel):
    """What a run may spend of each training row's privacy."""

    epsilon: float
    delta: float
    #: The noise that keeps to it. Each client of a federation has its own, so there it is None.
    noise_multiplier: float | None = None


class Recipe(BaseModel):
    #: None for a method that stands on no pretrained model.
    model: str | None
    #: The pieces that were asked for, as `lora+smart`.
    method: str
    #: By slot, every piece in use with all its options. Those that came by default are here too.
    pieces: dict[Slot, dict[str, dict[str, Any]]]
    seed: int = 0
    data_seed: int = 0
    steps: int = 0
    steps_per_epoch: int = 1
    #: The steps of a round.
    local_steps: int = 1
    lr: float = 0.0
    batch_size: int = 32
    micro_batch_size: int | None = None
    max_length: int | None
    precision: Literal["fp32", "bf16"]
    recompute: bool = False
    select_on: SelectOn = "none"
    privacy: Budget | None = None
    metric: str | None = None
    plugins: list[str] = []
