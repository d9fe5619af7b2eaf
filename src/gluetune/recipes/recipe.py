"""A run's settings with every default and measurement filled in."""

from typing import Any, Literal

from pydantic import BaseModel

from gluetune.recipes.spec import Slot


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
    lr: float = 0.0
    batch_size: int = 32
    micro_batch_size: int | None = None
    max_length: int | None
    precision: Literal["fp32", "bf16"]
    recompute: bool = False
    select_on: Literal["none", "holdout", "validation"] = "none"
    metric: str | None = None
    plugins: list[str] = []
