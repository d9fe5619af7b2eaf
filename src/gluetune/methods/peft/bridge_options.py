"""The options of `--method peft`. They are kept apart from the bridge so that a refusal needs no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ConfigDict, Field, field_validator

from gluetune.methods.peft.site_names import LinearSite, LinearSites
from gluetune.recipes.spec import Options


class PeftType(NamedTuple):
    """A supported adapter type, with its default configuration and sites.

    Attributes:
        name: Its `peft.PeftType`.
    """

    name: str
    settings: Mapping[str, Any] = {}
    sites: tuple[LinearSite, ...] = ("query", "value")


#: Only these are allowed, because a type that relies on peft's model or trainer would silently go wrong.
TYPES = {
    "boft": PeftType("BOFT"),
    "c3a": PeftType("C3A", {"block_size": 32}),
    "delora": PeftType("DELORA"),
    "dora": PeftType("LORA", {"use_dora": True}),
    "fourierft": PeftType("FOURIERFT"),
    "gralora": PeftType("GRALORA"),
    "hira": PeftType("HIRA"),
    "ia3": PeftType("IA3", sites=("key", "value", "ffn_out")),
    "loha": PeftType("LOHA"),
    "lokr": PeftType("LOKR"),
    "lora": PeftType("LORA"),
    "oft": PeftType("OFT"),
    "olora": PeftType("LORA", {"init_lora_weights": "olora"}),
    "pissa": PeftType("LORA", {"init_lora_weights": "pissa"}),
    "randlora": PeftType("RANDLORA"),
    "road": PeftType("ROAD"),
    "rslora": PeftType("LORA", {"use_rslora": True}),
    "vblora": PeftType("VBLORA"),
    "vera": PeftType("VERA"),
}

_REFUSAL_REASONS = {
    "it is a soft prompt, which --method prompt-tuning and mpt provide": (
        "prompt-tuning multitask-prompt-tuning p-tuning cpt"
    ),
    "peft hands its keys and values to attention as a KV cache, which gluetune's packed attention and "
    "encoders do not read; the nearest method is --method prompt-tuning": (
        "prefix-tuning adaption-prompt cartridge"
    ),
    "it adapts no linear layer": "ln-tuning trainable-tokens",
    "it can compute a layer by itself, which would skip other methods at that layer": "hra miss",
    "it needs a loss or a callback that only peft's own model and trainer provide": "pvera shadow",
    "it needs gradients and a schedule of its own, so it is a method: --method adalora": "adalora",
    "it routes among adapters through peft's own model": "xlora poly",
    "it routes by the whole batch, so a row's answer would depend on its neighbours": "lily",
    "it starts from passes over the data, which only peft's own model can make": "eva corda",
    "it quantises the base model in peft's own way; --quantize with peft.type=pissa is the nearest": "loftq",
}
REFUSED = {name: reason for reason, names in _REFUSAL_REASONS.items() for name in names.split()}


class BridgeOptions(Options):
    """The options of `peft`. Any other key, such as `peft.r`, goes to the type's configuration."""

    model_config = ConfigDict(extra="allow")

    type: str = "dora"
    """The adapter type, such as dora, ia3, vera, loha or oft. Its own options follow, as in peft.r=4."""
    sites: LinearSites | None = Field(None, min_length=1)
    """The linear layers that it adapts. Unless given, query and value, or for ia3 key, value and ffn_out."""

    @field_validator("type")
    @classmethod
    def _supported(cls, given: str) -> str:
        name = given.strip().lower().replace("_", "-")
        if name not in TYPES:
            reason = REFUSED.get(name, "the bridge has no such type")
            raise ValueError(f"{reason}. It takes {', '.join(TYPES)}")
        return name
