"""Classes from their names alone, through a natural language inference model (Yin et al. 2019)."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby, islice
from typing import Any

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, Pick
from gluetune.readouts.base import TransformerReadout, picked_scores
from gluetune.readouts.options import EntailmentOptions
from gluetune.tasks import templates
from gluetune.tasks.task import Example, Task


class Entailment(TransformerReadout):
    """A class's score is the logit of entailment. With several labels, that of contradiction is taken off."""

    top = "classifier"

    def __init__(
        self,
        options: EntailmentOptions,
        task: Task,
        pretrained: Pretrained,
        max_length: int,
        words: Sequence[str] = (),
    ) -> None:
        """`words` go into the hypotheses, in place of the class names."""
        super().__init__(task, pretrained, max_length)
        templates.check(options.hypothesis, ())
        self._hypotheses = [
            self._hypothesis(options, word)
            for word in words or [name.replace("_", " ") for name in task.classes]
        ]
        labels = [label.casefold() for label in pretrained.labels]
        self.entailed = labels.index("entailment")
        self._signs = {self.entailed: 1.0}
        if task.kind == "multilabel":
            against = next(at for at, label in enumerate(labels) if label not in ("entailment", "neutral"))
            self._signs[against] = -1.0

    def _hypothesis(self, options: EntailmentOptions, word: str) -> list[templates.Piece]:
        """Return the statement about one class. None of it is a field, so none of it is ever cut."""
        pieces = templates.render(options.hypothesis, Example("", {}), word)
        marked = self._lines.with_special_tokens(pieces) if options.special_tokens else pieces
        joined: list[templates.Piece] = []
        for is_text, run in groupby(marked, lambda piece: piece.token is None):
            alike = list(run)
            joined += [templates.Piece("".join(piece.text for piece in alike))] if is_text else alike
        return joined

    def attach(self, backbone: Any) -> None:
        self.layer = deepcopy(backbone.last_layer)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        premises = (templates.render(" ".join(self.task.inputs), example) for example in examples)
        made = iter(
            self._lines.make([[premise, claim] for premise in premises for claim in self._hypotheses])
        )
        classes = range(len(self._hypotheses))
        picks = [
            Pick(answer, answer, column, sign) for answer in classes for column, sign in self._signs.items()
        ]
        encoded = []
        for example in examples:
            own = list(islice(made, len(classes)))
            lines = [each.lines[0] for each in own]
            encoded.append(Encoded(example, lines, picks=picks, cut=any(each.cut for each in own)))
        return encoded

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return picked_scores(self.layer(outputs), batch, len(self._hypotheses))
