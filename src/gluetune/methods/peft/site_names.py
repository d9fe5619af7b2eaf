"""The names by which options choose linear layers."""

from typing import Literal

LinearSite = Literal["query", "key", "value", "attention_out", "ffn_in", "ffn_gate", "ffn_out"]
