"""Lexicon features: word scores from a sentiment lexicon, added to a model's own features.

A text has five features: the sum of its words' positive scores, the sum of their negative scores, and their
maximum, minimum and mean. The built-in lexicon is VADER's (Hutto and Gilbert 2014).
"""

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
from gluetune.methods.small.backbone import texts_of
from gluetune.methods.small.options import LexiconOptions
from gluetune.methods.small.vectors import tensor_to_text, text_to_tensor

_NUM_FEATURES = 5


def _normalised(text: str) -> str:
    return normalize("NFC", text).lower().replace("’", "'")


def word_scores(file: str | None) -> dict[str, float]:
    """Read a lexicon from `file`, or VADER's, with words in lower case and scores scaled into [−1, 1]."""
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
    return {_normalised(word).strip(): score / largest for word, score in pairs}


class Lexicon(Part):
    """Adds a linear function of a text's five lexicon features to the logits.

    That is the same as appending the features to the last layer's input.
    """

    options: LexiconOptions
    #: The word scores as JSON bytes, so that the run needs no other file.
    stored: Tensor

    def attach(self, model: Model) -> None:
        self.register_buffer("stored", text_to_tensor())
        self._tasks = list(model.readouts)
        outputs = (len(readout.task.classes) or 1 for readout in model.readouts.values())
        self.layers = nn.ModuleList(nn.Linear(_NUM_FEATURES, count, bias=False) for count in outputs)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Read and store the lexicon, and refuse one that scores none of the training words."""
        if len(self.stored):  # A warm start keeps the lexicon of the earlier run.
            return
        self.stored = text_to_tensor(json.dumps(word_scores(self.options.file))).to(model.device)
        if not any(any(self.pooled(text)) for text in texts_of(lesson.rows.examples)):
            raise UsageError(
                "bad_lexicon",
                f"{self.options.file or 'VADER'} scores none of the rows' words. "
                "Give a lexicon.file of single words in their language.",
            )

    @cached_property
    def _scores(self) -> Mapping[str, float]:
        scores = json.loads(tensor_to_text(self.stored))
        return {self._visible(word): score for word, score in scores.items()}

    def _visible(self, text: str) -> str:
        """Remove invisible characters such as joiners from a text, if `combining_marks` is on."""
        return re.sub(INVISIBLE, "", text) if self.options.combining_marks else text

    def _words(self, text: str) -> Iterator[str]:
        """Yield a text's words in lower case. A long text is read in blocks, to bound the memory used."""
        for block in map(_normalised, map(self._visible, blocks(text))):
            marks = marks_in(block) if self.options.combining_marks else ""
            word = re.compile(rf"\w[\w{marks}]*(?:['-]\w[\w{marks}]*)*")
            # What stands between spaces is tried whole first, because lists also score the likes of ":(".
            for token in block.split():
                yield from [token] if token in self._scores else word.findall(token)

    def pooled(self, *texts: str) -> list[float]:
        """Return the five lexicon features of the `texts` together. A word that is not listed scores 0."""
        counts = Counter(self._scores.get(word, 0.0) for text in texts for word in self._words(text))
        counts = counts or Counter([0.0])
        sums = [sum(score * n for score, n in counts.items() if sign * score > 0) for sign in (1, -1)]
        return [*sums, max(counts), min(counts), sum(sums) / counts.total()]

    def adjust_logits(self, run: Pass) -> Tensor:
        # Another part may run the model before `prepare` has read the lexicon. The layers are zero then.
        if not len(self.stored):
            return run.scores
        pooled = run.scores.new_tensor([self.pooled(*row.fields.values()) for row in run.batch.examples])
        return run.scores + self.layers[self._tasks.index(run.batch.task)](pooled)
