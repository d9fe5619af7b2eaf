"""The table of word vectors, with its tokeniser."""

from collections.abc import Iterable
from functools import cached_property

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import embedding

from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.stored import as_tensor, as_text
from gluetune.methods.small.vocabulary import UNKNOWN, vocabulary

_PROJECTION_UNITS = 400


class Vectors(nn.Module):
    """Empty until it is filled from the data, or from a run's weights."""

    table: Tensor
    copy: Tensor
    spelling: Tensor

    def __init__(self, options: VectorOptions) -> None:
        super().__init__()
        assert options.width
        self.options, self.width = options, options.projected or options.width
        if options.trains:
            self.table = nn.Parameter(torch.empty(0, options.width))
        else:
            self.register_buffer("table", torch.empty(0, options.width))
        self.register_buffer("copy", torch.empty(0, options.width))
        self.register_buffer("spelling", as_tensor())
        self.projection = nn.Sequential()
        if options.projected:
            units = _PROJECTION_UNITS
            self.projection.extend([nn.Linear(options.width, units), nn.ReLU(), nn.Linear(units, self.width)])

    def fill(self, training: Iterable[str], scored: Iterable[str]) -> None:
        tokenizer, self.table.data = vocabulary(self.options, training, scored)
        self.spelling = as_tensor(tokenizer.to_str())
        if self.options.frozen_copy:
            self.copy = self.table.detach().clone()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(as_text(self.spelling))
        tokenizer.encode_special_tokens = True  # Text that spells a special token stays text.
        return tokenizer

    @property
    def end(self) -> int:
        """The id of the mark that ends every text."""
        return len(self.table) - 1

    @cached_property
    def unknown(self) -> int:
        """The id that all unknown words share, or -1."""
        ids = map(self.tokenizer.token_to_id, (UNKNOWN, "<unk>"))
        return next((id for id in ids if id is not None), -1)

    def forward(self, ids: Tensor) -> Tensor:
        """A filter that reads two channels and adds the results is one that reads their sum."""
        rows = embedding(ids, self.table, sparse=True)
        return self.projection(rows + embedding(ids, self.copy) if len(self.copy) else rows)

    @torch.no_grad()
    def fold(self) -> None:
        """Keep one table, of the vectors as the network gets them."""
        self.table.data = self(torch.arange(len(self.table), device=self.table.device))
        self.copy, self.projection = self.copy[:0], nn.Sequential()
