"""Classes from their names alone, through a natural language inference model (Yin et al. 2019)."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from torch import Tensor

from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.transformer import Transformer
from gluetune.core.axes import Readout
from gluetune.core.batch import Batch, Encoded, Pick
from gluetune.readouts.answers import answer_for, picked_scores
from gluetune.readouts.lines import LineMaker
from gluetune.readouts.options import EntailmentOptions
from gluetune.tasks import templates
from gluetune.tasks.task import Example, Task


class Entailment(Readout):
    """A class's score is the logit of entailment. With several labels, that of contradiction is taken off."""

    def __init__(
        self,
        options: EntailmentOptions,
        task: Task,
        pretrained: Pretrained,
        max_length: int,
        words: Sequence[str] = (),
    ) -> None:
        """`words` go into the hypotheses, in place of the class names."""
        super().__init__()
        templates.check(options.hypothesis, ())
        self.task = task
        self.answer = answer_for(task)
        self._pretrained = pretrained
        self._lines = LineMaker(pretrained.tokenizer, max_length, task.cuttable)
        self._hypotheses = [
            [templates.Piece(templates.render_text(options.hypothesis, Example("", {}), word))]
            for word in words or [name.replace("_", " ") for name in task.classes]
        ]
        labels = [label.casefold() for label in pretrained.labels]
        self.entailed = labels.index("entailment")
        self._signs = {self.entailed: 1.0}
        if task.kind == "multilabel":
            against = next(at for at, label in enumerate(labels) if label not in ("entailment", "neutral"))
            self._signs[against] = -1.0

    def load_backbone(self) -> Transformer:
        return self._pretrained.load("classifier")

    def attach(self, backbone: Any) -> None:
        self.layer = deepcopy(backbone.last_layer)

    def leave_room(self, tokens: int, option: str) -> None:
        self._lines.reserve(tokens, option)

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
