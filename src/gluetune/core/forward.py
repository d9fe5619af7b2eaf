"""One forward pass, and the ways in which a method may change it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import Batch, Indices, Tokens, on


class Clock(NamedTuple):
    """Where training stands. Everything counts from 0, and `step` up to `total`."""

    step: int
    total: int
    steps_per_epoch: int = 1
    #: Federated clients are averaged after each round. Central training keeps the same count.
    steps_per_round: int = 1

    @property
    def round(self) -> int:
        return self.step // self.steps_per_round

    @property
    def local_step(self) -> int:
        return self.step % self.steps_per_round


class Site(NamedTuple):
    """A place in a backbone.

    `kind` is `embeddings`; a linear layer: `query`, `key`, `value`, `attention_out`, `ffn_in`, `ffn_gate`
    or `ffn_out`; `ffn`, the last three with the activation between them; or `scores`, the attention's
    before masking and softmax, as `[pairs, heads]`, line by line and then query by query.
    `stack` is `main`, or in an encoder-decoder also `decoder` and `cross`.
    """

    kind: str
    layer: int = 0
    stack: str = "main"


EMBEDDINGS = Site("embeddings")


@dataclass(frozen=True)
class Where:
    """What an edit is being shown. A padded backbone shows a batch's tokens over several calls."""

    run: "Pass"
    site: Site
    #: The batch's source or its target.
    lines: Tokens
    #: [n], the rows' places among those flat tokens. Empty for rows that are no tokens, as when DeBERTa
    #: projects its relative positions.
    places: Indices
    device: torch.device
    #: The backward pass is computing this call again, which must have no effects.
    repeated: bool = False

    @property
    def tokens(self) -> Tensor:
        return on(self.device, self.places)

    @property
    def example(self) -> Tensor:
        """[n], the example that each row belongs to."""
        return on(self.device, self.lines.example_index[self.places])

    @property
    def commit(self) -> bool:
        """Whether this call may change buffers."""
        return self.run.commit and not self.repeated

    def note(self, key: Hashable, value: Tensor) -> None:
        """Leave `value` in the pass's notes, for a loss term or a later layer."""
        if not self.repeated:
            self.run.notes.setdefault(key, []).append(value)

    def record(self, rows: Tensor) -> None:
        """Leave the site's `rows` for `Pass.recorded`."""
        self.note(self.site, rows)
        self.note((self.site, "tokens"), self.tokens)


Layer = Callable[[Tensor], Tensor]

#: `edit(inner, x, where)` stands in for `inner(x)`. It sees real tokens only, as `[n, width]`.
Edit = Callable[[Layer, Tensor, Where], Tensor]

#: `weights(name, parameter)` gives the value that a pass uses in place of a trained parameter.
Weights = Callable[[str, nn.Parameter], Tensor]


@dataclass
class Pass:
    """All that belongs to one forward pass, so that none of it is left on the modules."""

    batch: Batch
    #: Draws the dropout masks, so that another pass can repeat them. None turns dropout off.
    dropout: int | None = None
    edits: Mapping[Site, Edit] = field(default_factory=dict)
    #: Of the passes over one training batch, only this one may change buffers.
    commit: bool = False
    notes: dict[Hashable, list[Tensor]] = field(default_factory=dict)
    #: What the readout was given, once the backbone has run.
    outputs: Tensor = field(init=False)
    #: [E, answers] in fp32 or better, once the readout has run.
    scores: Tensor = field(init=False)

    def recorded(self, site: Site) -> Tensor:
        """`[T, width]`, in the tokens' order however many calls they came in."""
        return torch.cat(self.notes[site])[torch.cat(self.notes[site, "tokens"]).argsort()]


def widened(x: Tensor) -> Tensor:
    """In fp32 or better."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


_example_index: ContextVar[Indices | None] = ContextVar("owners", default=None)


@contextmanager
def tracking_examples(example_index: Indices | None) -> Iterator[None]:
    """`example_index` is shaped like the leading axes of the tensors inside, or is None if unknown."""
    token = _example_index.set(example_index)
    try:
        yield
    finally:
        _example_index.reset(token)


def set_example_index(example_index: Indices | None) -> None:
    """Other owners for the rest of the enclosing `tracking_examples`."""
    _example_index.set(example_index)


def example_index_of(rows: tuple[int, ...]) -> Indices | None:
    """The example of each row of a tensor whose leading axes are `rows`, flattened. None if in doubt."""
    example_index = _example_index.get()
    if example_index is None:
        return None
    if example_index.shape in (rows, (1, *rows)) or rows == (*example_index.shape, 1):
        return example_index.ravel()
    padded = len(rows) == 2 and example_index.shape == (rows[0], 1)
    return np.repeat(example_index, rows[1]) if padded else None
