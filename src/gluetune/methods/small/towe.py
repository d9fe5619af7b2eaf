"""ToWE: task-oriented word embedding (Liu et al. 2018), in its CBOW form.

Word vectors are learned from the training texts by CBOW with negative sampling, plus a term for the salient
words, which are much more frequent in one class than in any other. For a salient word w, and salient words a
of the same class and b of another, the objective gains `λ·Σ (cos(w, a) − cos(w, b))`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, logsigmoid

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.data.units import sentences_and_phrases
from gluetune.methods.small.backbone import vectors_of
from gluetune.methods.small.options import ToweOptions
from gluetune.methods.small.vocabulary import VECTOR_STD
from gluetune.progress import progress

_WORDS_PER_STEP, _RATE = 1024, 0.1
_MIN_FREQUENCY_RATIO, _MIN_ROWS = 1.8, 3


def salient_words(texts: Sequence[Sequence[int]], labels: Sequence[int], vocabulary_size: int) -> Tensor:
    """Return, for each word of the vocabulary, the class for which it is salient, or -1.

    A word is salient for a class if it occurs in a clearly larger fraction of its rows than of any other's.
    """
    counts = np.zeros((max(labels) + 1, vocabulary_size))
    for ids, label in zip(texts, labels, strict=True):
        counts[label, list(set(ids))] += 1
    frequencies = (counts + 1) / (np.bincount(labels)[:, None] + 2)
    runner_up, top = np.sort(np.vstack([frequencies, np.zeros(vocabulary_size)]), 0)[-2:]
    clear = (top >= _MIN_FREQUENCY_RATIO * runner_up) & (counts.max(0) >= _MIN_ROWS)
    return torch.from_numpy(np.where(clear, frequencies.argmax(0), -1))


def class_separation(table: Tensor, words: Tensor, classes: Tensor, pairs: int) -> Tensor:
    """Return `Σ cos(w, a) − cos(w, b)`, which is high when the salient words cluster by class.

    Args:
        table: The word vectors, `[vocabulary, width]`.
        words: The ids of this step's words, of which the salient ones are the w.
        classes: What `salient_words` returned.
        pairs: How many words a are drawn from w's class, and as many words b from the others.
    """
    salient, words = (classes >= 0).nonzero()[:, 0], words[classes[words] >= 0]
    total = table.new_zeros(())

    def unit_sum(ids: Tensor) -> Tensor:
        return nn.functional.normalize(embedding(ids, table, sparse=True)).sum(0)

    for label in classes[words].unique():
        same, others = salient[classes[salient] == label], salient[classes[salient] != label]
        if len(others):
            w = unit_sum(words[classes[words] == label])
            a, b = (unit_sum(group[torch.randint(len(group), (pairs,))]) for group in (same, others))
            total = total + w @ (a - b)
    return total


class Towe(Part):
    """Learns the word vectors from the training texts before the first step, except in a warm start."""

    options: ToweOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        if lesson.protocol.warm_starts:
            return
        vectors, rows = vectors_of(model), lesson.rows.examples
        joined = [" ".join(row.fields.values()) for row in rows]
        texts = [text.ids for text in vectors.tokenizer.encode_batch_fast(joined, add_special_tokens=False)]
        names = {label: i for i, label in enumerate(dict.fromkeys((row.task, row.label) for row in rows))}
        labels = [names[row.task, row.label] for row in rows]
        # A treebank's phrases are left out, because they would repeat their sentences' contexts.
        if model.readout.task.has_phrases:
            sentences = list(sentences_and_phrases(joined))
            texts, labels = [texts[i] for i in sentences], [labels[i] for i in sentences]
        classes = salient_words(texts, labels, len(vectors.table))
        table = self.learn(texts, classes, vectors.table.detach().cpu())
        vectors.table.data = (table * VECTOR_STD / table.std()).to(vectors.table)

    def learn(self, texts: Sequence[Sequence[int]], classes: Tensor, start: Tensor) -> Tensor:
        """Train vectors from the table `start` by AdaGrad, and return them, `[vocabulary, width]`.

        `classes` is what `salient_words` returned. A step's words share their negative samples and their
        pairs.
        """
        options, padding_id = self.options, len(start) - 1
        gap = [padding_id] * options.window
        stream = torch.tensor([*gap, *(id for text in texts for id in (*text, *gap))])
        positions = (stream != padding_id).nonzero()[:, 0]
        offsets = torch.tensor([step for step in range(-options.window, options.window + 1) if step])
        noise = torch.bincount(stream[positions], minlength=len(start)).float() ** 0.75
        table, outputs = nn.Parameter(start.clone()), nn.Parameter(torch.zeros_like(start))
        optimiser = torch.optim.Adagrad([table, outputs], _RATE)
        with (
            progress("Learning vectors", options.passes) as show,
            torch.sparse.check_sparse_tensor_invariants(False),
        ):
            for done in range(options.passes if len(positions) else 0):
                for batch in positions[torch.randperm(len(positions))].split(_WORDS_PER_STEP):
                    words, neighbours = stream[batch], stream[batch[:, None] + offsets]
                    context = embedding_bag(neighbours, table, sparse=True, padding_idx=padding_id)
                    right = (context * embedding(words, outputs, sparse=True)).sum(-1)
                    negatives = noise.multinomial(options.negatives, replacement=True)
                    wrong = context @ embedding(negatives, outputs, sparse=True).T
                    objective = logsigmoid(right).sum() + logsigmoid(-wrong).sum()
                    if options.weight:
                        separation = class_separation(table, words, classes, options.pairs)
                        objective = objective + options.weight * separation
                    (-objective).backward()
                    optimiser.step()
                    optimiser.zero_grad()
                show(done + 1, "")
        return table.detach()
