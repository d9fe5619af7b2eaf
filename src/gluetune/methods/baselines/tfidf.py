"""TF-IDF as a backbone, under a linear head."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from gluetune.analysis.terms import term_ids
from gluetune.core.batch import Batch, Encoded, Indices, TokenSequence
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Backbone
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.baselines import TfidfOptions
from gluetune.readouts.head import LinearReadout
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text

#: From this many characters, a row may have more distinct terms than is safe to count.
_HUGE_ROW = 100_000


def counted(ids: Iterator[int]) -> TokenSequence:
    """Return a line of the distinct terms, with how often each occurs as its `types`."""
    counts = Counter(ids)
    return TokenSequence(array("q", counts), array("i", counts.values()))


class Tfidf(Backbone):
    """`(1 + ln count) · idf`, with a row's words and its character n-grams each scaled to unit length."""

    accelerated = False

    def __init__(self) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.empty(0, dtype=torch.int64), requires_grad=False)  # Sorted hashes.
        self.idf = nn.Parameter(torch.empty(0), requires_grad=False)
        self.altered = set(self.weights())

    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def learn(self, rows: Sequence[TokenSequence], most: int) -> None:
        terms, frequencies = np.unique(np.concatenate([row.ids for row in rows]), return_counts=True)
        if not len(terms):
            raise UsageError("no_text", "The training rows have no text. Name its column with --text.")
        kept = np.sort(np.argsort(-frequencies, kind="stable")[:most])
        self.terms.data = torch.from_numpy(terms[kept])
        self.idf.data = torch.from_numpy(np.log((1 + len(rows)) / (1 + frequencies[kept])) + 1).float()

    def matrix(
        self, ids: Indices, occurrences: Indices, lengths: Sequence[int] | Indices
    ) -> sparse.csr_array:
        """Return `[rows, terms]` from the rows' distinct terms, end to end, and how often each occurs."""
        terms = self.terms.numpy()
        column = np.searchsorted(terms, ids).clip(max=len(terms) - 1).astype(np.int32)
        row = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        known = terms[column] == ids
        cells = (occurrences[known].astype(np.float32), (row[known], column[known]))
        counts = sparse.csr_array(cells, shape=(len(lengths), len(terms)))
        values = (1 + np.log(counts.data)) * self.idf.numpy()[counts.indices]
        half = 2 * np.repeat(np.arange(len(lengths)), np.diff(counts.indptr)) + terms[counts.indices] % 2
        counts.data = (values / np.sqrt(np.bincount(half, values**2))[half]).astype(np.float32)
        return counts

    def forward(self, run: Pass) -> Tensor:
        source = run.batch.source
        cells = self.matrix(source.ids, source.types, source.lengths).tocoo()
        indices = torch.from_numpy(np.stack(cells.coords)).long()
        return torch.sparse_coo_tensor(
            indices, torch.from_numpy(cells.data), cells.shape, is_coalesced=True, check_invariants=False
        )


class TermHead(LinearReadout):
    def __init__(self, options: TfidfOptions, task: Task, _pretrained: None, _max_length: None) -> None:
        super().__init__(task)
        self.options = options

    def load_backbone(self) -> Tfidf:
        self.layer = nn.Linear(1, len(self.task.classes) or 1)
        self.layer.weight.data = self.layer.weight.data[:, :0]
        self._backbone = [Tfidf()]  # In a list, so that its weights are saved once.
        return self._backbone[0]

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        encoded = []
        for example in examples:
            ids = self._ids(example)
            if sum(map(len, example.fields.values())) >= _HUGE_ROW:
                ids = filter(set(self._backbone[0].terms.tolist()).__contains__, ids)
            encoded.append(Encoded(example, [counted(ids)]))
        return encoded

    def features(self, model: Model, examples: Sequence[Example]) -> sparse.csr_array:
        """These rows also set the vocabulary."""
        assert isinstance(model.backbone, Tfidf)
        rows = [counted(self._ids(example)) for example in examples]
        model.backbone.learn(rows, self.options.terms)
        ids, counts = np.concatenate([row.ids for row in rows]), np.concatenate([row.types for row in rows])
        return model.backbone.matrix(ids, counts, [len(row.ids) for row in rows])

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        row, column = outputs.indices()
        shares = (self.layer.weight[:, column] * outputs.values()).T
        return self.layer.bias.repeat(len(batch), 1).index_add_(0, row, shares)

    def _ids(self, example: Example) -> Iterator[int]:
        texts = [render_text(template, example) for template in self.task.inputs]
        return term_ids(texts, self.options.combining_marks)
