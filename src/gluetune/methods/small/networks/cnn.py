"""Kim's convolutional network for sentence classification (2014).

Filters of a few widths slide over the word vectors, and each filter's feature is the maximum over time of its
ReLU output. After every step, a max-norm constraint rescales the last layer's weights.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import on
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import hidden_layer, max_pool, window_mask, windows
from gluetune.methods.small.options import CnnOptions, MaxNormOptions
from gluetune.readouts.head import LinearReadout
from gluetune.tasks.task import Task


class Cnn(Network):
    """Convolves the word vectors with filters of several widths, and max-pools each filter over time."""

    inference_token_factor = (
        8  # Prediction costs one product per distinct word, so larger batches are cheaper per token.
    )

    def __init__(self, options: CnnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filters = nn.ModuleList(nn.Linear(size * width, options.filters) for size in options.widths)
        self.hidden = hidden_layer(len(options.widths) * options.filters, options.hidden)
        self.features = options.hidden or len(options.widths) * options.filters
        self.shortest = max(options.widths)

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(self.shortest - 1)
        # In training, dropout gives each occurrence of a word its own vector, so none can be shared.
        by_window = self.training or torch.compiler.is_exporting()
        convolve = self._convolve_by_window if by_window else self._convolve_by_word
        pooled = [max_pool(maps, window_mask(text.mask, size)) for size, maps in convolve(text)]
        return self.hidden(torch.cat(pooled, -1).relu())

    def _convolve_by_window(self, text: Text) -> Iterator[tuple[int, Tensor]]:
        """Yield each filter width with its feature maps, `[sequences, windows, filters]`."""
        for size, filters in zip(self.options.widths, self.filters, strict=True):
            yield size, filters(windows(text.vectors, text.mask, size)[0])

    def _convolve_by_word(self, text: Text) -> Iterator[tuple[int, Tensor]]:
        """Yield the same feature maps as `_convolve_by_window`, faster when words repeat.

        Each distinct word is multiplied once by each position of a filter, and windows sum those products.
        """
        ids = text.ids.masked_fill(~text.mask, -1).cpu().numpy()
        _, *unique = np.unique(ids, return_index=True, return_inverse=True)
        first, word = (on(text.ids.device, array) for array in unique)
        vectors, word = text.vectors.flatten(0, 1)[first], word.view(ids.shape)
        for size, filters in zip(self.options.widths, self.filters, strict=True):
            weight = filters.get_parameter("weight").unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1)
            products = (vectors @ weight.T).view(-1, self.options.filters)
            indices = word.unfold(1, size, 1) * size + torch.arange(size, device=word.device)
            sums = nn.functional.embedding_bag(indices.flatten(0, 1), products, mode="sum")
            yield size, sums.unflatten(0, indices.shape[:2]) + filters.bias


class MaxNorm(Part):
    """After each step, scales down any class's weights in the last layer whose L2 norm is over the limit."""

    options: MaxNormOptions

    @torch.no_grad()
    def after(self, model: Model, clock: Clock, forget: object) -> None:
        for readout in model.readouts.values():
            if (weight := cast(LinearReadout, readout).layer.weight).requires_grad:
                weight.renorm_(2, 0, self.options.norm)
