"""TF-IDF as a backbone, under a linear head."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from gluetune.analysis.terms import term_ids
from gluetune.core.axes import Backbone
from gluetune.core.batch import Batch, Encoded, Indices, Line
from gluetune.core.model import Model
from gluetune.core.passes import Pass
from gluetune.errors import UsageError
from gluetune.methods.baselines import TfidfOptions
from gluetune.readouts.head import LinearReadout
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text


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

    def learn(self, rows: Sequence[Indices], most: int) -> None:
        terms, frequencies = np.unique(np.concatenate([np.unique(row) for row in rows]), return_counts=True)
        if not len(terms):
            raise UsageError("no_text", "The training rows have no text. Name its column with --text.")
        kept = np.sort(np.argsort(-frequencies, kind="stable")[:most])
        self.terms.data = torch.from_numpy(terms[kept])
        self.idf.data = torch.from_numpy(np.log((1 + len(rows)) / (1 + frequencies[kept])) + 1).float()

    def matrix(self, ids: Indices, lengths: Sequence[int] | Indices) -> sparse.csr_array:
        terms = self.terms.numpy()
        column = np.searchsorted(terms, ids).clip(max=len(terms) - 1).astype(np.int32)
        row = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        known = terms[column] == ids
        ones = np.ones(known.sum(), dtype=np.float32)
        counts = sparse.csr_array((ones, (row[known], column[known])), shape=(len(lengths), len(terms)))
        values = (1 + np.log(counts.data)) * self.idf.numpy()[counts.indices]
        half = 2 * np.repeat(np.arange(len(lengths)), np.diff(counts.indptr)) + terms[counts.indices] % 2
        counts.data = (values / np.sqrt(np.bincount(half, values**2))[half]).astype(np.float32)
        return counts

    def forward(self, run: Pass) -> Tensor:
        cells = self.matrix(run.batch.source.ids, run.batch.source.lengths).tocoo()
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
        return Tfidf()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        return [Encoded(example, [Line(self._ids(example))]) for example in examples]

    def features(self, model: Model, examples: Sequence[Example]) -> sparse.csr_array:
        """These rows also set the vocabulary."""
        assert isinstance(model.backbone, Tfidf)
        rows = [np.array(self._ids(example), dtype=np.int64) for example in examples]
        model.backbone.learn(rows, self.options.terms)
        return model.backbone.matrix(np.concatenate(rows), [len(row) for row in rows])

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        row, column = outputs.indices()
        shares = (self.layer.weight[:, column] * outputs.values()).T
        return self.layer.bias.repeat(len(batch), 1).index_add_(0, row, shares)

    def _ids(self, example: Example) -> list[int]:
        return term_ids([render_text(template, example) for template in self.task.inputs])
