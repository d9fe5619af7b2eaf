"""One forward pass, and the ways in which a method may change it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from gluetune.core.batch import Batch


class Clock(NamedTuple):
    """Where training stands: `step` counts from 0 up to `total`."""

    step: int
    total: int


class Site(NamedTuple):
    """A place in a backbone.

    `kind` is `embeddings` or a linear layer: `query`, `key`, `value`, `attention_out`, `ffn_in`,
    `ffn_gate` or `ffn_out`. `stack` is `main`, or in an encoder-decoder also `decoder` and `cross`.
    """

    kind: str
    layer: int = 0
    stack: str = "main"


EMBEDDINGS = Site("embeddings")


class Where(NamedTuple):
    run: "Pass"
    site: Site
    #: [n], which of the batch's flat tokens the edit is shown.
    tokens: Tensor


#: `edit(inner, x, where)` stands in for `inner(x)`. It sees real tokens only, as `[n, width]`.
Edit = Callable[[Callable[[Tensor], Tensor], Tensor, Where], Tensor]

#: `weights(name, parameter)` gives the value that a pass uses in place of a trained parameter.
Weights = Callable[[str, nn.Parameter], Tensor]


@dataclass
class Pass:
    """All that belongs to one forward pass, so that none of it is left on the modules."""

    batch: Batch
    #: Draws the dropout masks, so that another pass can repeat them. None turns dropout off.
    dropout: int | None = None
    edits: Mapping[Site, Edit] = field(default_factory=dict)
    #: [E, answers] in fp32 or better, once the readout has run.
    scores: Tensor = field(init=False)
