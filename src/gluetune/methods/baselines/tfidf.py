"""The TF-IDF baseline: a backbone of word and character n-gram features, under a linear head."""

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

# A row of this many characters is filtered by the vocabulary first, to bound the memory for counting terms.
_HUGE_ROW = 100_000


def counted(ids: Iterator[int]) -> TokenSequence:
    """Return a sequence of the distinct term ids, with how often each occurs as its `types`."""
    counts = Counter(ids)
    return TokenSequence(array("q", counts), array("i", counts.values()))


class Tfidf(Backbone):
    """Weighs each term by `(1 + ln count) · idf`. Words and character n-grams are normalised separately."""

    accelerated = False

    def __init__(self) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.empty(0, dtype=torch.int64), requires_grad=False)  # Sorted hashes.
        self.idf = nn.Parameter(torch.empty(0), requires_grad=False)
        self.altered = set(self.weights())

    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def learn(self, rows: Sequence[TokenSequence], max_terms: int) -> None:
        """Set the vocabulary to the `max_terms` terms that occur in the most rows, and compute their idf."""
        terms, frequencies = np.unique(np.concatenate([row.ids for row in rows]), return_counts=True)
        if not len(terms):
            raise UsageError("no_text", "The training rows have no text. Name its column with --text.")
        kept = np.sort(np.argsort(-frequencies, kind="stable")[:max_terms])
        self.terms.data = torch.from_numpy(terms[kept])
        self.idf.data = torch.from_numpy(np.log((1 + len(rows)) / (1 + frequencies[kept])) + 1).float()

    def matrix(self, ids: Indices, occurrences: Indices, lengths: Indices) -> sparse.csr_array:
        """Return the TF-IDF features, `[rows, terms]`.

        Args:
            ids: Each row's distinct term ids, end to end.
            occurrences: How often each of them occurs in its row.
            lengths: `[rows]`, the number of distinct terms in each row.
        """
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
    """A linear layer on TF-IDF features, which needs no pretrained model."""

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
        """Learn the vocabulary from `examples`, and return their TF-IDF features, `[E, terms]`."""
        assert isinstance(model.backbone, Tfidf)
        rows = [counted(self._ids(example)) for example in examples]
        model.backbone.learn(rows, self.options.terms)
        ids, counts = np.concatenate([row.ids for row in rows]), np.concatenate([row.types for row in rows])
        return model.backbone.matrix(ids, counts, np.array([len(row.ids) for row in rows]))

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        row, column = outputs.indices()
        terms = (self.layer.weight[:, column] * outputs.values()).T
        return self.layer.bias.repeat(len(batch), 1).index_add_(0, row, terms)

    def _ids(self, example: Example) -> Iterator[int]:
        texts = [render_text(template, example) for template in self.task.inputs]
        return term_ids(texts, self.options.combining_marks)
