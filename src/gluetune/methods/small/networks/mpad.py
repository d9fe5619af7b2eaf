"""MPAD: message passing attention networks for documents (Nikolentzos et al. 2020).

A text is a graph whose nodes are its distinct words, with an edge from each word to the next, and a master
node linked to all. With Â the row-normalised adjacency matrix, each round updates the nodes by
`H ← GRU(MLP(Â·H), H)`, and is read out by attention over the words beside the master's state. The paper's
"path" form also links a document's sentences, which for one sentence changes nothing.
"""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import attention_pool, hidden_layer
from gluetune.methods.small.options import MpadOptions
from gluetune.tasks.task import Task


def word_graph(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Build each text's graph of adjacent words.

    Node 0 is the master, and a word whose first occurrence is at position i is node i + 1.

    Returns:
        The row-normalised adjacency matrix, `[sequences, to, from]`, and which nodes are words,
        `[sequences, nodes]`.
    """
    first = (ids[:, :, None] == ids[:, None]).int().argmax(-1)
    nodes = nn.functional.one_hot(first + 1, ids.shape[1] + 1) * mask[..., None].float()
    words = nodes.any(1)
    edges = (nodes[:, 1:].mT @ nodes[:, :-1]).float()
    edges[:, 0], edges[:, :, 0] = words, words
    return edges / edges.sum(-1, keepdim=True).clamp(min=1), words


def _two_layers(inputs: int, units: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU())


class MessagePassing(nn.Module):
    """One round of message passing over the word graph, with its attention readout."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lift, self.message = _two_layers(inputs, units), _two_layers(units, units)
        self.update = nn.GRUCell(units, units)
        self.attention = nn.Sequential(nn.Linear(units, units), nn.Tanh(), nn.Linear(units, 1, bias=False))

    def forward(self, states: Tensor, graph: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nodes' next states, and the round's readout, `[sequences, 2 × units]`."""
        x = self.lift(states)
        states = self.update(self.message(graph.to(x.dtype) @ x).flatten(0, 1), x.flatten(0, 1)).view_as(x)
        return states, torch.cat([attention_pool(states, self.attention(states), words), states[:, 0]], -1)


class Mpad(Network):
    """Passes messages over a text's word graph, and joins the readouts of all the rounds."""

    whole_batches = True

    def __init__(self, options: MpadOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        units = self.features = options.units
        widths = [width] + [units] * (options.rounds - 1)
        self.rounds = nn.ModuleList(MessagePassing(inputs, units) for inputs in widths)
        self.norm = nn.BatchNorm1d(2 * units * options.rounds)
        self.hidden = hidden_layer(2 * units * options.rounds, units)

    def forward(self, text: Text) -> Tensor:
        graph, words = word_graph(text.ids, text.mask)
        states, summaries = nn.functional.pad(text.vectors, (0, 0, 1, 0)), []
        for layer in self.rounds:
            states, summary = layer(states, graph, words)
            summaries.append(summary)
        self.norm.train(self.training and len(states) > 1)  # Batch norm needs more than one example.
        return self.hidden(self.norm(torch.cat(summaries, -1)))
