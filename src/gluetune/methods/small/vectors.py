"""A small model's embedding table, together with its tokeniser."""

from collections.abc import Iterable
from functools import cached_property

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import embedding

from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vocabulary import UNKNOWN, build_vocabulary

_PROJECTION_UNITS = 400


class Vectors(nn.Module):
    """Looks up word vectors. It is empty until `fill` builds it, or a run's weights are loaded."""

    table: Tensor
    #: The frozen second channel of a multichannel CNN, or empty.
    copy: Tensor
    #: The tokeniser's JSON, as bytes.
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
        self.register_buffer("spelling", text_to_tensor())
        self.projection = nn.Sequential()
        if options.projected:
            units = _PROJECTION_UNITS
            self.projection.extend([nn.Linear(options.width, units), nn.ReLU(), nn.Linear(units, self.width)])

    def fill(self, training: Iterable[str], scored: Iterable[str]) -> None:
        """Build the tokeniser and the table, for the training texts and the texts that will be scored."""
        tokenizer, self.table.data = build_vocabulary(self.options, training, scored)
        self.spelling = text_to_tensor(tokenizer.to_str())
        if self.options.frozen_copy:
            self.copy = self.table.detach().clone()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(tensor_to_text(self.spelling))
        tokenizer.encode_special_tokens = True  # Text that spells a special token stays text.
        return tokenizer

    @property
    def end_id(self) -> int:
        """The id of the end-of-text token, which is the table's last row."""
        return len(self.table) - 1

    @cached_property
    def unknown_id(self) -> int:
        """The id that all unknown words share, or -1 if the tokeniser has none."""
        ids = map(self.tokenizer.token_to_id, (UNKNOWN, "<unk>"))
        return next((id for id in ids if id is not None), -1)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the vectors of `ids`, after any projection.

        A frozen second channel is added in, because a filter that reads two channels and sums the results is
        the same as one that reads their sum.
        """
        rows = embedding(ids, self.table, sparse=True)
        return self.projection(rows + embedding(ids, self.copy) if len(self.copy) else rows)

    @torch.no_grad()
    def fold(self) -> None:
        """Merge the second channel and the projection into the table, without changing the outputs."""
        self.table.data = self(torch.arange(len(self.table), device=self.table.device))
        self.copy, self.projection = self.copy[:0], nn.Sequential()


def text_to_tensor(text: str = "") -> Tensor:
    """Return text as UTF-8 bytes, so that it can be saved among a run's weights and needs no other file."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def tensor_to_text(stored: Tensor) -> str:
    return stored.cpu().numpy().tobytes().decode()
