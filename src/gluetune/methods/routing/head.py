"""The routing loop and the readout that Heinsen's two heads share.

The backbone is frozen, and every token's state at every depth is an input capsule. Input i has an activation
a_i and casts a vote for each output j. Routing probabilities R_ij, which start uniform, split the activation
into a used part and an ignored part, and from them comes the credit φ of each vote:

    U_ij = σ(a_i)·R_ij
    φ_ij = β_use·U_ij − β_ignore·(σ(a_i) − U_ij)

The heads train with mixup. Their optimiser is AdamW, where the author's is RAdam with a one-cycle schedule.
"""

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
    """Return the used activation U and the credit φ, each `[examples, inputs, outputs]`.

    Args:
        active: σ(a), `[examples, inputs]`.
        routes: R, which sums to 1 over the outputs and broadcasts to the result's shape.
        use: β_use, the benefit of each unit that an output uses.
        ignore: β_ignore, the cost of each unit that an output ignores.
    """
    used = active[..., None] * routes
    return used, use * used - ignore * (active[..., None] - used)


class RoutingHead(TransformerReadout):
    """A readout that routes the hidden states of all tokens and depths to the classes' scores."""

    top = "depths"

    def __init__(self, options: RoutingOptions, task: Task, pretrained: Pretrained, max_length: int) -> None:
        super().__init__(task, pretrained, max_length, separator="\n")
        self.options = options
        self.width, self.depths = pretrained.width, pretrained.config.num_hidden_layers + 1
        self.num_outputs = len(task.classes) or 1

    @abstractmethod
    def route(self, states: Tensor, presence: Tensor) -> Tensor:
        """Return the scores, `[examples, classes]`, of a padded group of examples.

        Args:
            states: `[examples, length, depths, width]`.
            presence: `[examples, length]`: 1 at real tokens, 0 in padding, and in between under mixup.
        """

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        texts = [[render(template, row) for template in self.task.inputs] for row in examples]
        return [
            Encoded(row, [line._replace(read=range(len(line.ids)))], cut=truncated)
            for row, ((line,), truncated) in zip(examples, self._builder.make(texts), strict=True)
        ]

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self._mixup_scores(outputs, batch, np.arange(len(batch)), np.ones(len(batch), np.float32))

    def loss(self, run: Pass) -> Tensor:
        """Return each example's loss. In training, mixup blends its states and its label with a partner's."""
        if run.dropout is None or not self.options.mixup:
            return super().loss(run)
        rng, gold = np.random.default_rng(run.dropout), run.batch.columns["gold"]
        partners = rng.permutation(len(gold))
        weights = rng.beta(self.options.mixup, self.options.mixup, len(gold)).astype(np.float32)
        scores = self._mixup_scores(run.outputs, run.batch, partners, weights)
        weight = on(gold.device, weights)
        partner_gold = gold[on(gold.device, partners)]
        return weight * self.answer.loss(scores, gold) + (1 - weight) * self.answer.loss(scores, partner_gold)

    def _mixup_scores(self, outputs: Tensor, batch: Batch, partners: Indices, weights: np.ndarray) -> Tensor:
        """Return the scores of the examples after blending their states with their partners', token by token.

        Args:
            outputs: The states of all the batch's tokens, `[tokens, depths × width]`.
            batch: Says which example each token belongs to.
            partners: The index of each example's partner.
            weights: Each example's weight in its blend. Its partner gets the rest, so 1 means no mixup.
        """
        device, lengths = outputs.device, np.bincount(batch.output_example_index)
        starts, mixed_lengths = np.cumsum(lengths) - lengths, np.maximum(lengths, lengths[partners])

        def padded(rows: Indices, weight: np.ndarray, width: int) -> tuple[Tensor, Tensor]:
            cells, real = grid(starts[rows], lengths[rows], width=width)
            presence = on(device, real * weight[:, None]).to(outputs.dtype)
            return outputs[on(device, cells)] * presence[..., None], presence

        groups, scores = similar_lengths(mixed_lengths, device), []
        for rows in groups:
            length = mixed_lengths[rows].max()
            states, presence = padded(rows, weights[rows], length)
            if (weights[rows] < 1).any():
                partner_states, partner_presence = padded(partners[rows], 1 - weights[rows], length)
                states, presence = states + partner_states, presence + partner_presence
            scores.append(self.route(states.unflatten(-1, (self.depths, self.width)), presence))
        return torch.cat(scores)[on(device, np.argsort(np.concatenate(groups)))]
