"""Recurrent neural filters (Yang 2018), with no dropout inside the recurrence."""

from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import maximum, windows
from gluetune.methods.small.options import RnfOptions
from gluetune.tasks.task import Task


class Rnf(Network):
    """One LSTM reads each window from a zero state, and its last state is the window's feature."""

    def __init__(self, options: RnfOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filter = nn.LSTM(width, options.units, batch_first=True)
        self.features, self.shortest = options.units, options.window

    def by_window(self, text: Text) -> tuple[Tensor, Tensor]:
        runs, inside = windows(text.vectors, text.mask, self.shortest)
        states, _ = self.filter(runs.flatten(0, 1).unflatten(1, (self.shortest, -1)))
        return states[:, -1].unflatten(0, inside.shape), inside

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(self.shortest - 1)
        return maximum(*self.by_window(text))
