"""Task-oriented word embedding on CBOW (Liu et al. 2018)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, logsigmoid

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.data.phrases import sentences_and_phrases
from gluetune.methods.small.backbone import vectors_of
from gluetune.methods.small.options import ToweOptions
from gluetune.methods.small.vocabulary import SPREAD
from gluetune.progress import progress

_WORDS_PER_STEP, _RATE = 1024, 0.1
_LEAST_LIFT, _LEAST_ROWS = 1.8, 3


def salient_words(texts: Sequence[Sequence[int]], labels: Sequence[int], words: int) -> Tensor:
    """[words], the class in whose rows each word is clearly more frequent than in any other's, or -1."""
    rows = np.zeros((max(labels) + 1, words))
    for ids, label in zip(texts, labels, strict=True):
        rows[label, list(set(ids))] += 1
    shares = (rows + 1) / (np.bincount(labels)[:, None] + 2)
    runner_up, top = np.sort(np.vstack([shares, np.zeros(words)]), 0)[-2:]
    clear = (top >= _LEAST_LIFT * runner_up) & (rows.max(0) >= _LEAST_ROWS)
    return torch.from_numpy(np.where(clear, shares.argmax(0), -1))


def class_gap(table: Tensor, words: Tensor, classes: Tensor, pairs: int) -> Tensor:
    """`Σ cos(w, a) − cos(w, b)` over the salient `words`, and `pairs` of a from w's class and b not."""
    salient, words = (classes >= 0).nonzero()[:, 0], words[classes[words] >= 0]
    total = table.new_zeros(())
    for own in classes[words].unique():
        groups = salient[classes[salient] == own], salient[classes[salient] != own]
        if len(groups[1]):
            w, a, b = (
                nn.functional.normalize(embedding(ids, table, sparse=True))
                for ids in (
                    words[classes[words] == own],
                    *(each[torch.randint(len(each), (pairs,))] for each in groups),
                )
            )
            total = total + w.sum(0) @ (a.sum(0) - b.sum(0))
    return total


class Towe(Part):
    """A step's words share their negatives and their pairs, and the optimiser is AdaGrad."""

    options: ToweOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        if lesson.protocol.warm_starts:
            return
        vectors, rows = vectors_of(model), lesson.rows.examples
        spelled = [" ".join(row.fields.values()) for row in rows]
        texts = [own.ids for own in vectors.tokenizer.encode_batch_fast(spelled, add_special_tokens=False)]
        names = {label: at for at, label in enumerate(dict.fromkeys((row.task, row.label) for row in rows))}
        labels = [names[row.task, row.label] for row in rows]
        # A phrase repeats its sentence's contexts.
        whole = list(sentences_and_phrases(spelled)) if model.readout.task.has_phrases else range(len(rows))
        texts, labels = [texts[at] for at in whole], [labels[at] for at in whole]
        table = self.learn(
            texts, salient_words(texts, labels, len(vectors.table)), vectors.table.detach().cpu()
        )
        vectors.table.data = (table * SPREAD / table.std()).to(vectors.table)

    def learn(self, texts: Sequence[Sequence[int]], classes: Tensor, start: Tensor) -> Tensor:
        options, blank = self.options, len(start) - 1
        gap = [blank] * options.window
        stream = torch.tensor([*gap, *(id for text in texts for id in (*text, *gap))])
        places = (stream != blank).nonzero()[:, 0]
        around = torch.tensor([step for step in range(-options.window, options.window + 1) if step])
        noise = torch.bincount(stream[places], minlength=len(start)).float() ** 0.75
        table, outputs = nn.Parameter(start.clone()), nn.Parameter(torch.zeros_like(start))
        optimiser = torch.optim.Adagrad([table, outputs], _RATE)
        with (
            progress("Learning vectors", options.passes) as show,
            torch.sparse.check_sparse_tensor_invariants(False),
        ):
            for done in range(options.passes if len(places) else 0):
                for own in places[torch.randperm(len(places))].split(_WORDS_PER_STEP):
                    context = embedding_bag(
                        stream[own[:, None] + around], table, sparse=True, padding_idx=blank
                    )
                    right = (context * embedding(stream[own], outputs, sparse=True)).sum(-1)
                    wrong = (
                        context
                        @ embedding(noise.multinomial(options.negatives, True), outputs, sparse=True).T
                    )
                    gain = logsigmoid(right).sum() + logsigmoid(-wrong).sum()
                    if options.weight:
                        gain = gain + options.weight * class_gap(table, stream[own], classes, options.pairs)
                    (-gain).backward()
                    optimiser.step()
                    optimiser.zero_grad()
                show(done + 1, "")
        return table.detach()
