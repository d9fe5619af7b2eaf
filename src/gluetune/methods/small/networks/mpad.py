"""Message passing attention networks (Nikolentzos et al. 2020), on one graph per text."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import attended, hidden_layer
from gluetune.methods.small.options import MpadOptions
from gluetune.tasks.task import Task


def word_graph(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Â as `[lines, to, from]`, and which nodes exist. Node 0 is the master; a word is at its first place."""
    first = (ids[:, :, None] == ids[:, None]).int().argmax(-1)
    nodes = nn.functional.one_hot(first + 1, ids.shape[1] + 1) * mask[..., None].float()
    words = nodes.any(1)
    edges = (nodes[:, 1:].mT @ nodes[:, :-1]).float()
    edges[:, 0], edges[:, :, 0] = words, words
    return edges / edges.sum(-1, keepdim=True).clamp(min=1), words


def _two_layers(inputs: int, units: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU())


class Round(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lift, self.message = _two_layers(inputs, units), _two_layers(units, units)
        self.update = nn.GRUCell(units, units)
        self.attention = nn.Sequential(nn.Linear(units, units), nn.Tanh(), nn.Linear(units, 1, bias=False))

    def forward(self, states: Tensor, graph: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """The next states, and their summary."""
        x = self.lift(states)
        states = self.update(self.message(graph.to(x.dtype) @ x).flatten(0, 1), x.flatten(0, 1)).view_as(x)
        return states, torch.cat([attended(states, self.attention(states), words), states[:, 0]], -1)


class Mpad(Network):
    """Its "path" form adds a chain over a document's sentences, which for one sentence is a single node."""

    whole_batches = True

    def __init__(self, options: MpadOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = self.features = options.units
        self.rounds = nn.ModuleList(
            Round(units if later else width, units) for later in range(options.rounds)
        )
        self.norm = nn.BatchNorm1d(2 * units * options.rounds)
        self.hidden = hidden_layer(2 * units * options.rounds, units)

    def forward(self, text: Text) -> Tensor:
        graph, words = word_graph(text.ids, text.mask)
        states, summaries = nn.functional.pad(text.vectors, (0, 0, 1, 0)), []
        for each in self.rounds:
            states, summary = each(states, graph, words)
            summaries.append(summary)
        self.norm.train(self.training and len(states) > 1)  # One row has no variance.
        return self.hidden(self.norm(torch.cat(summaries, -1)))
