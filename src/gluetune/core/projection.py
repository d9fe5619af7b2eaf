"""One view of a linear layer, however its model family stores or fuses the weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Projection:
    """The linear layer at a site, with one weight layout for every model family.

    Attributes:
        module: The torch module. At an `ffn` site it is the whole network, and at `scores` the attention.
        chunk: Which of the module's chunks of outputs this layer is, from 0.
        num_chunks: How many chunks the module has: 3 where query, key and value are fused, and otherwise 1.
        shares: The chunks' relative sizes, where they differ, as under grouped-query attention.
        groups: How many times the chunks take turns among the outputs, as in GPT-NeoX once for each head.
    """

    module: Any
    chunk: int = 0
    num_chunks: int = 1
    shares: tuple[int, ...] = ()
    groups: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs. Unlike `weight`, this never needs the weight's values."""
        outputs, inputs = self.module.weight.shape[:: 1 if isinstance(self.module, nn.Linear) else -1]
        return self._sizes(outputs)[self.chunk], inputs

    @property
    def weight(self) -> Tensor:
        """The weight as `[outputs, inputs]`, even where it is stored transposed, as in GPT-2.

        It is a view, unless there are several `groups`. `assign` changes the weight in either case.
        """
        return self.select(self.module.weight)

    def select(self, stored: Tensor) -> Tensor:
        """Return this layer's `[outputs, inputs]` of a tensor that is laid out as the module's weight."""
        return self.split(self._by_output(stored), 0)[self.chunk]

    @property
    def bias(self) -> Tensor | None:
        """The bias, `[outputs]`, or None if the layer has none."""
        return None if self.module.bias is None else self.split(self.module.bias, 0)[self.chunk]

    def assign(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Overwrite the layer's weight, `[outputs, inputs]`, and its bias if it has one and one is given."""
        for fused, values in ((self._by_output(self.module.weight), weight), (self.module.bias, bias)):
            if fused is not None and values is not None:
                chunks = self.split(fused.detach(), 0)
                chunks[self.chunk] = values.detach()
                fused.detach().copy_(self.join(chunks, 0))

    def split(self, fused: Tensor, dim: int = -1) -> list[Tensor]:
        """Split a tensor that has the module's outputs along `dim` into the module's chunks."""
        if self.num_chunks == 1:
            return [fused]
        dim %= fused.ndim
        grouped = fused.unflatten(dim, (self.groups, -1))
        chunks = grouped.split(self._sizes(grouped.shape[dim + 1]), dim + 1)
        return [chunk.flatten(dim, dim + 1) for chunk in chunks]

    def join(self, chunks: Sequence[Tensor], dim: int = -1) -> Tensor:
        """Undo `split`."""
        if self.num_chunks == 1:
            return chunks[0]
        dim %= chunks[0].ndim
        grouped = [chunk.unflatten(dim, (self.groups, -1)) for chunk in chunks]
        return torch.cat(grouped, dim + 1).flatten(dim, dim + 1)

    def _by_output(self, stored: Tensor) -> Tensor:
        return stored if isinstance(self.module, nn.Linear) else stored.T

    def _sizes(self, outputs: int) -> list[int]:
        shares = self.shares or (1,) * self.num_chunks
        return [outputs * share // sum(shares) for share in shares]
