"""Reading a user's table of entities, and finding their names among a text's tokens."""

from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from gluetune.backbones.networks.tokenizer import WORD_START
from gluetune.data.tables.reading import read_table
from gluetune.errors import UsageError
from gluetune.messages import log

_LARGEST = float(np.finfo(np.float32).max)
_SHAPE = "Give a table whose first column holds the names, and whose other columns hold their vectors."


class Entities(NamedTuple):
    """A table of entities as tensors.

    Attributes:
        names: `[entities, longest]`, the token ids of each name, padded with -1.
        vectors: `[entities, width]`.
    """

    names: Tensor
    vectors: Tensor


def read_entities(path: str, tokenizer: PreTrainedTokenizerBase) -> Entities:
    """Read the names and vectors of a table. Where names have the same tokens, the first row counts."""
    table = read_table(path)
    filled = [at for at in range(len(table.columns)) if any(row[at] not in (None, "") for row in table.rows)]
    if len(filled) < 2:
        raise UsageError("bad_entities", f"{table.name} has only one column. {_SHAPE}")
    texts = [text.strip() for text in table.texts(filled[0] + 1)]
    if not any(map(str.isalpha, "".join(texts))):
        raise UsageError("bad_entities", f"The first column of {table.name} has no names. {_SHAPE}")
    vectors = [
        _vector([row[at] for at in filled[1:]], table.place(index)) for index, row in enumerate(table.rows)
    ]
    spelt = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    rows: dict[tuple[int, ...], int] = {}
    # pandas numbers the columns of an array, and such a header looks like a row.
    has_header = len(vectors[0]) > 2 and vectors[0] == list(range(len(vectors[0])))
    for index, (ids, vector) in islice(enumerate(zip(spelt, vectors, strict=True)), has_header, None):
        if len(vector) != len(vectors[0]):
            fault = f"it has {len(vector)} numbers, where the first row has {len(vectors[0])}"
            raise UsageError("bad_entities", f"{table.place(index)}: {fault}. {_SHAPE}")
        if ids and tokenizer.unk_token_id not in ids:
            rows.setdefault(tuple(ids), index)
    if not rows:
        raise UsageError("bad_entities", f"{table.name} has no name that the vocabulary can spell. {_SHAPE}")
    if left_out := len(table) - has_header - len(rows):
        log.warning(
            "%s: left out %s of %s names, which are blank, repeated or beyond the vocabulary.",
            *(table.name, f"{left_out:,}", f"{len(table):,}"),
        )
    names = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-1)
    return Entities(names, torch.tensor([vectors[index] for index in rows.values()]))


def _vector(cells: Any, place: str) -> list[float]:
    """Return the numbers of a row, which are in a cell each, or in one cell as a list."""
    if len(cells) == 1:
        (only,) = cells
        cells = only if isinstance(only, list) else _listed(str(only).strip()) or [""]
    vector = []
    for cell in cells:
        try:
            # Where the decimal mark is a comma, a spreadsheet saves numbers with one.
            vector.append(float(cell.replace(",", ".") if isinstance(cell, str) else cell))
        except (TypeError, ValueError):
            vector.append(np.nan)
        if not abs(vector[-1]) < _LARGEST:
            fault = f"{str(cell)[:40]!r} is not a finite number"
            raise UsageError("bad_entities", f"{place}: {fault}. {_SHAPE}")
    return vector


def _listed(text: str) -> list[str]:
    """Split a list of numbers. A comma with no space is a decimal mark, if there is no point or bracket."""
    separator = "," if text.startswith("[") or "." in text else ", "
    return text.strip("[]").replace(separator, " ").split()


def word_continuations(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Return for each token whether it continues a word, in a WordPiece or a byte-level vocabulary."""
    pieces = [piece or "" for piece in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    if WORD_START not in pieces or "##s" in pieces:
        return torch.tensor([piece.startswith("##") for piece in pieces])
    return torch.tensor([piece[:1].isalnum() and not piece.startswith(WORD_START) for piece in pieces])


class Linker(nn.Module):
    """Links each mention of an entity at its first token. The longest name that ends with a word wins."""

    names: Tensor
    continues_word: Tensor

    def __init__(self, entities: int, longest: int, vocabulary: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.full((entities, longest), -1))
        self.register_buffer("continues_word", torch.zeros(vocabulary, dtype=torch.bool))

    @cached_property
    def _index(self) -> tuple[dict[tuple[int, ...], int], dict[int, int], list[bool]]:
        """The entities by name, the longest name that starts with each token, and `continues_word`."""
        names = [tuple(token for token in row if token >= 0) for row in self.names.tolist()]
        longest = {name[0]: len(name) for name in sorted(names, key=len)}
        return {name: entity for entity, name in enumerate(names, 1)}, longest, self.continues_word.tolist()

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return each token's entity, `[sequences, length]`. Entities count from 1, and 0 is none."""
        links = [self._link(row) for row in input_ids.tolist()]
        return torch.tensor(links, device=input_ids.device)

    def _link(self, ids: list[int]) -> list[int]:
        entities, longest, continues = self._index
        links, start = [0] * len(ids), 0
        while start < len(ids):
            ends = range(min(len(ids), start + longest.get(ids[start], 0)), start, -1)
            whole = (end for end in ends if end == len(ids) or not continues[ids[end]])
            end = next((end for end in whole if tuple(ids[start:end]) in entities), None)
            if end:
                links[start] = entities[tuple(ids[start:end])]
            start = end or start + 1
        return links
