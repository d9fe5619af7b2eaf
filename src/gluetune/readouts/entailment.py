"""Zero-shot classification from class names, with a natural language inference model (Yin et al. 2019)."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby, islice
from typing import Any

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, Pick
from gluetune.errors import UsageError
from gluetune.readouts.base import TransformerReadout, picked_scores
from gluetune.readouts.options import EntailmentOptions
from gluetune.tasks import templates
from gluetune.tasks.task import Example, Task


class Entailment(TransformerReadout):
    """Scores each class by the logit that the text entails a hypothesis about that class.

    In a multi-label task, the logit of contradiction is subtracted.
    """

    top = "classifier"

    def __init__(
        self,
        options: EntailmentOptions,
        task: Task,
        pretrained: Pretrained,
        max_length: int,
        words: Sequence[str] = (),
    ) -> None:
        """Build a hypothesis for each class, from its name or else from the matching one of `words`."""
        super().__init__(task, pretrained, max_length)
        templates.check(options.hypothesis, ())
        if options.words is not None and len(options.words) != len(task.classes):
            raise UsageError(
                "bad_words", f"entailment.words needs one phrase for each of: {', '.join(task.classes)}."
            )
        words = words or options.words or [name.replace("_", " ") for name in task.classes]
        self._hypotheses = [self._hypothesis(options, word) for word in words]
        labels = [label.casefold() for label in pretrained.labels]
        self.entailed = labels.index("entailment")
        self._signs = {self.entailed: 1.0}
        if task.kind == "multilabel":
            against = next(at for at, label in enumerate(labels) if label not in ("entailment", "neutral"))
            self._signs[against] = -1.0

    def _hypothesis(self, options: EntailmentOptions, word: str) -> list[templates.Piece]:
        """Return the hypothesis about one class, as template text that is never truncated."""
        pieces = templates.render(options.hypothesis, Example("", {}), word)
        marked = self._builder.with_special_tokens(pieces) if options.special_tokens else pieces
        joined: list[templates.Piece] = []
        for is_text, run in groupby(marked, lambda piece: piece.token is None):
            alike = list(run)
            joined += [templates.Piece("".join(piece.text for piece in alike))] if is_text else alike
        return joined

    def attach(self, backbone: Any) -> None:
        self.layer = deepcopy(backbone.last_layer)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        premises = (templates.render(" ".join(self.task.inputs), example) for example in examples)
        pairs = [[premise, hypothesis] for premise in premises for hypothesis in self._hypotheses]
        made, classes = iter(self._builder.make(pairs)), len(self._hypotheses)
        picks = [Pick(i, i, column, sign) for i in range(classes) for column, sign in self._signs.items()]
        encoded = []
        for example in examples:
            by_class = list(islice(made, classes))
            source = [windows[0] for windows, _ in by_class]
            encoded.append(Encoded(example, source, picks=picks, cut=any(cut for _, cut in by_class)))
        return encoded

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return picked_scores(self.layer(outputs), batch, len(self._hypotheses))
