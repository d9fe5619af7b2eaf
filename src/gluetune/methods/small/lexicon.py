"""Word scores beside a model's own features. The built-in list is VADER's (Hutto and Gilbert 2014)."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.resources import files
from typing import cast
from unicodedata import normalize

from torch import Tensor, nn

from gluetune.analysis.terms import INVISIBLE, blocks, marks_in
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.data.sources import open_dataset
from gluetune.errors import UsageError, needing_extra
from gluetune.methods.small.options import LexiconOptions
from gluetune.methods.small.stored import as_tensor, as_text

_POOLS = 5


def _plain(text: str) -> str:
    return normalize("NFC", text).lower().replace("’", "'")


def word_scores(file: str | None) -> dict[str, float]:
    """In lower case, and scaled to a largest magnitude of 1."""
    if file is None:
        with needing_extra("lexicon", "VADER's lexicon"):
            lines = files("vaderSentiment").joinpath("vader_lexicon.txt").read_text("utf-8").splitlines()
        pairs = [(word, float(score)) for word, score, *_ in (line.split("\t") for line in lines if line)]
    else:
        try:
            (split,) = open_dataset(file, text=1, label=2, kind="number").splits()
        except UsageError as error:
            remedy = "Save it with a header row, the words first and their scores second."
            raise UsageError(error.code, f"lexicon.file: {error} {remedy}") from None
        pairs = [(row.fields["text"], cast(float, row.label)) for row in split.examples]
    largest = max(abs(score) for _, score in pairs) or 1.0
    return {_plain(word).strip(): score / largest for word, score in pairs}


class Lexicon(Part):
    """Adds a linear layer over the positive sum, negative sum, maximum, minimum and mean of a text's scores.

    That is the same as joining them to the last layer's inputs. The run keeps the list.
    """

    options: LexiconOptions
    stored: Tensor

    def attach(self, model: Model) -> None:
        self.register_buffer("stored", as_tensor())
        self._tasks = list(model.readouts)
        tasks = (readout.task for readout in model.readouts.values())
        self.layers = nn.ModuleList(nn.Linear(_POOLS, len(own.classes) or 1, bias=False) for own in tasks)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def prepare(self, model: Model, lesson: Lesson) -> None:
        if len(self.stored):  # A warm start has its source's list.
            return
        self.stored = as_tensor(json.dumps(word_scores(self.options.file))).to(model.device)
        texts = (text for row in lesson.rows.examples for text in row.fields.values())
        if not any(any(self.pooled(text)) for text in texts):
            raise UsageError(
                "bad_lexicon",
                f"{self.options.file or 'VADER'} scores none of the rows' words. "
                "Give a lexicon.file of single words in their language.",
            )

    @cached_property
    def _scores(self) -> Mapping[str, float]:
        scores = json.loads(as_text(self.stored))
        return {self._visible(word): score for word, score in scores.items()}

    def _visible(self, text: str) -> str:
        return re.sub(INVISIBLE, "", text) if self.options.combining_marks else text

    def _words(self, text: str) -> Iterator[str]:
        for block in map(_plain, map(self._visible, blocks(text))):
            marks = marks_in(block) if self.options.combining_marks else ""
            word = re.compile(rf"\w[\w{marks}]*(?:['-]\w[\w{marks}]*)*")
            # What stands between spaces is tried whole first, because lists also score the likes of ":(".
            for token in block.split():
                yield from [token] if token in self._scores else word.findall(token)

    def pooled(self, *texts: str) -> list[float]:
        counts = Counter(self._scores.get(word, 0.0) for text in texts for word in self._words(text))
        counts = counts or Counter([0.0])
        sums = [sum(score * n for score, n in counts.items() if sign * score > 0) for sign in (1, -1)]
        return [*sums, max(counts), min(counts), sum(sums) / counts.total()]

    def adjust_logits(self, run: Pass) -> Tensor:
        # An earlier part runs the model as it prepares, while these layers are zero.
        if not len(self.stored):
            return run.scores
        pooled = run.scores.new_tensor([self.pooled(*row.fields.values()) for row in run.batch.examples])
        return run.scores + self.layers[self._tasks.index(run.batch.task)](pooled)
