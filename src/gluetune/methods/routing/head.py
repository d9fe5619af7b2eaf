"""What Heinsen's two heads share: their input, the credit that routing assigns, and mixup."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Batch, Encoded, Indices, on
from gluetune.core.forward import Pass
from gluetune.methods.routing import RoutingOptions
from gluetune.readouts.base import TransformerReadout
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render


def credit(active: Tensor, routes: Tensor, use: Tensor, ignore: Tensor) -> tuple[Tensor, Tensor]:
    """U and φ, `[rows, inputs, outputs]`. `routes` split each input's `active` share among the outputs."""
    used = active[..., None] * routes
    return used, use * used - ignore * (active[..., None] - used)


class RoutingHead(TransformerReadout):
    """The optimiser is AdamW, where the author's is RAdam under a one-cycle schedule."""

    top = "depths"

    def __init__(self, options: RoutingOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length, separator="\n")
        self.options = options
        self.width, self.depths = pretrained.width, pretrained.config.num_hidden_layers + 1
        self.answers = len(task.classes) or 1

    @abstractmethod
    def route(self, states: Tensor, present: Tensor) -> Tensor:
        """Scores from `[rows, length, depths, width]`, of which `[rows, length]` says how much is there."""

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        made = self._lines.make(
            [[render(template, row) for template in self.task.inputs] for row in examples]
        )
        return [
            Encoded(row, [line._replace(read=range(len(line.ids)))], cut=cut)
            for row, ((line,), cut) in zip(examples, made, strict=True)
        ]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._blended(outputs, batch, np.arange(len(batch)), np.ones(len(batch), np.float32))

    def loss(self, run: Pass) -> Tensor:
        if run.dropout is None or not self.options.mixup:
            return super().loss(run)
        draws, gold = np.random.default_rng(run.dropout), run.batch.columns["gold"]
        partners = draws.permutation(len(gold))
        shares = draws.beta(self.options.mixup, self.options.mixup, len(gold)).astype(np.float32)
        scores, own = self._blended(run.outputs, run.batch, partners, shares), on(gold.device, shares)
        other = gold[on(gold.device, partners)]
        return own * self.answer.loss(scores, gold) + (1 - own) * self.answer.loss(scores, other)

    def _blended(self, outputs: Tensor, batch: Batch, partners: Indices, shares: np.ndarray) -> Tensor:
        """The scores of each row's states, blended place by place with its partner's."""
        device, lengths = outputs.device, np.bincount(batch.output_example_index)
        starts, longer = np.cumsum(lengths) - lengths, np.maximum(lengths, lengths[partners])

        def padded(rows: Indices, share: np.ndarray, width: int) -> tuple[Tensor, Tensor]:
            cells, real = grid(starts[rows], lengths[rows], width=width)
            present = on(device, real * share[:, None]).to(outputs.dtype)
            return outputs[on(device, cells)] * present[..., None], present

        groups, scores = similar_lengths(longer, device), []
        for rows in groups:
            states, present = padded(rows, shares[rows], longer[rows].max())
            if (shares[rows] < 1).any():
                more, also = padded(partners[rows], 1 - shares[rows], longer[rows].max())
                states, present = states + more, present + also
            scores.append(self.route(states.unflatten(-1, (self.depths, self.width)), present))
        return torch.cat(scores)[on(device, np.argsort(np.concatenate(groups)))]
