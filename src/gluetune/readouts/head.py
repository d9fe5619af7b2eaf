"""The classification head: a linear layer on a pooled representation of each sequence."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.sentence_encoder import dense_layers, read_encoder
from gluetune.backbones.transformer import Top
from gluetune.core.batch import Batch, Encoded, Pick, TokenSequence
from gluetune.core.deciders import NumberDecider
from gluetune.core.inference import score_table
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.readouts.answers import Number
from gluetune.readouts.base import TaskReadout, TransformerReadout, picked_scores
from gluetune.readouts.options import EmbeddingOptions, HeadOptions
from gluetune.readouts.sequences import Text
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import Piece, render

_INIT_STD = 0.02
_TOPS: dict[str, Top] = {"stock": "classifier", "mean": "mean", "first": "states", "last": "states"}


class LinearReadout(TaskReadout):
    """A readout that ends in one linear layer, which `probe` can fit in place of gradient descent."""

    layer: nn.Linear

    def features(self, model: Model, examples: Sequence[Example]) -> Any:
        """Return the layer's inputs for `examples`, `[E, inputs]`, as a NumPy array."""
        layer = self.layer
        self.add_module("layer", nn.Identity())
        try:
            return score_table(model, examples)[0].numpy()
        finally:
            self.layer = layer


class Head(TransformerReadout, LinearReadout):
    """Scores all classes from one sequence or, in a multiple-choice task, each choice from its own."""

    def __init__(self, options: HeadOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length, separator=options.separator)
        self.options = options
        self.top = _TOPS[options.pooling]
        self._by_choice = task.kind in ("choice", "entity")

    def attach(self, backbone: Any) -> None:
        outputs = 1 if self._by_choice else len(self.task.classes) or 1
        self.dense = dense_layers(self._pretrained) if self.options.dense else nn.Sequential()
        if self.options.pooling != "stock":
            width = len(self.dense[-2].get_parameter("weight")) if self.dense else self._pretrained.width
            self.layer = _new_layer(width, outputs, bias=True)
        else:
            pretrained = backbone.last_layer
            self.layer = _new_layer(pretrained.in_features, outputs, bias=pretrained.bias is not None)
            self._copy_rows(pretrained.state_dict(), self._pretrained.labels)
            for parameter in backbone.head_weights().values():
                parameter.requires_grad_(self.options.trains == "all")
        self.layer.requires_grad_(self.options.trains != "none")

    def keep_pretrained_layer(self, backbone: Any) -> None:
        """Use the checkpoint's final layer as it is, to answer exactly as the checkpoint does."""
        self.layer = backbone.last_layer
        if self.task.kind == "number":
            self.answer = Number()

    def continue_from(self, task: Task, saved: Mapping[str, Tensor], prefix: str) -> None:
        """Copy the head that an earlier run learned, wherever its outputs mean the same as this one's.

        Args:
            task: The earlier run's task.
            saved: That run's saved weights.
            prefix: The prefix of its readout's keys in `saved`.
        """
        layer = {name: saved[f"{prefix}layer.{name}"] for name in self.layer.state_dict()}
        if task.kind != self.task.kind:
            return
        if task.kind in ("class", "multilabel"):
            self._copy_rows(layer, task.classes, partly=bool(task.columns and self.task.columns))
            return
        if isinstance(self.answer, Number):  # Keep the predictions, although the two tasks' scales differ.
            new, old = self.answer.decider, NumberDecider.for_task(task)
            layer = {name: values * old.unit / new.unit for name, values in layer.items()}
            if "bias" in layer:
                layer["bias"] += (old.centre - new.centre) / new.unit
        self.layer.load_state_dict(layer)

    def _copy_rows(self, layer: Mapping[str, Tensor], classes: Sequence[str], partly: bool = False) -> None:
        """Copy `layer`'s rows by class name, if every class matches or, with `partly`, for those that do."""
        row_of = {name.casefold(): row for row, name in enumerate(classes)}
        names = (name.casefold() for name in self.task.classes)
        known = {row: row_of[name] for row, name in enumerate(names) if name in row_of}
        if known and (partly or len(known) == len(self.task.classes)) and not self._by_choice:
            for name, values in self.layer.state_dict().items():
                values[list(known)] = layer[name][list(known.values())].to(values)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        choices = [example.choices if self._by_choice else ("",) for example in examples]
        texts = [
            self._prefixed([render(template, example, choice) for template in self.task.inputs])
            for example, row_choices in zip(examples, choices, strict=True)
            for choice in row_choices
        ]
        made = iter(self._builder.make(texts, windows=self.options.chunks))
        encoded = []
        for example, row_choices in zip(examples, choices, strict=True):
            source: list[TokenSequence] = []
            picks: list[Pick] = []
            any_cut = False
            for choice, (windows, cut) in enumerate(islice(made, len(row_choices))):
                picks += [Pick(choice, len(source) + at, 0, 1 / len(windows)) for at in range(len(windows))]
                source += map(self._marked, windows)
                any_cut |= cut
            encoded.append(Encoded(example, source, picks=picks, cut=any_cut))
        return encoded

    def sequence_of(self, segments: Sequence[Sequence[int]]) -> TokenSequence:
        """Return the input sequence for one or two segments that were tokenised elsewhere."""
        prefix = self._builder.tokenise([self.options.prefix.rstrip()])[0] if self.options.prefix else []
        return self._marked(self._builder.truncate([[*prefix, *segments[0]], *segments[1:]]))

    def _prefixed(self, text: Text) -> Text:
        return [[Piece(self.options.prefix), *text[0]], *text[1:]] if self.options.prefix else text

    def _marked(self, sequence: TokenSequence) -> TokenSequence:
        """Mark the token that stands for the sequence, if the pooling reads just one."""
        if self.top != "states":
            return sequence
        return sequence._replace(read=[0 if self.options.pooling == "first" else len(sequence.ids) - 1])

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        scores = self.layer(self.dense(outputs))
        if self._by_choice:
            return picked_scores(scores, batch, max(len(example.choices) for example in batch.examples))
        example, weights = batch.columns["picks"][0], batch.columns["pick_weights"][:, None]
        return scores.new_zeros(len(batch), scores.shape[1]).index_add(0, example, scores * weights)


def follow_model(options: EmbeddingOptions, pretrained: Pretrained) -> tuple[dict[str, Any], int | None]:
    """Return the option values that the model's own files decide, and the length that it was trained at."""
    pooling: str = options.pooling
    if pooling == "stock" and options.dense:
        raise UsageError("bad_option", "head.dense follows a pooling. Add --set head.pooling=own.")
    if pooling == "stock" and not pretrained.has_classifier:
        return {"pooling": "last" if pretrained.language_model == "causal" else "mean"}, None
    if pooling != "own":
        return {}, None
    encoder = read_encoder(pretrained)
    own = {"dense": bool(encoder.dense), "prefix": encoder.prefix}
    unset = {key: value for key, value in own.items() if value and getattr(options, key) is None}
    return {"pooling": encoder.pooling, **unset}, encoder.length


def _new_layer(inputs: int, outputs: int, *, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=_INIT_STD)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
