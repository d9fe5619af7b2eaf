"""Kim's convolutional network (2014)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import on
from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import hidden_layer, maximum, whole_windows, windows
from gluetune.methods.small.options import CnnOptions
from gluetune.tasks.task import Task


class Cnn(Network):
    lightness = 8  # The more tokens, the more of them are repeats.

    def __init__(self, options: CnnOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filters = nn.ModuleList(nn.Linear(size * width, options.filters) for size in options.widths)
        self.hidden = hidden_layer(len(options.widths) * options.filters, options.hidden)
        self.features = options.hidden or len(options.widths) * options.filters
        self.shortest = max(options.widths)

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(self.shortest - 1)
        # Dropout makes each occurrence of a word another vector.
        responses = self._by_window if self.training or torch.compiler.is_exporting() else self._by_word
        pooled = [maximum(own, whole_windows(text.mask, size)) for size, own in responses(text)]
        return self.hidden(torch.cat(pooled, -1).relu())

    def _by_window(self, text: Text) -> Iterator[tuple[int, Tensor]]:
        for size, filters in zip(self.options.widths, self.filters, strict=True):
            yield size, filters(windows(text.vectors, text.mask, size)[0])

    def _by_word(self, text: Text) -> Iterator[tuple[int, Tensor]]:
        """The same, with each distinct word multiplied once for each place that it can take in a window."""
        ids = text.ids.masked_fill(~text.mask, -1).cpu().numpy()
        first, word = (on(text.ids.device, own) for own in np.unique(ids, True, True)[1:])
        vectors, word = text.vectors.flatten(0, 1)[first], word.view(ids.shape)
        for size, filters in zip(self.options.widths, self.filters, strict=True):
            weight = filters.get_parameter("weight").unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1)
            shares = (vectors @ weight.T).view(-1, self.options.filters)
            cells = word.unfold(1, size, 1) * size + torch.arange(size, device=word.device)
            sums = nn.functional.embedding_bag(cells.flatten(0, 1), shares, mode="sum")
            yield size, sums.unflatten(0, cells.shape[:2]) + filters.bias
