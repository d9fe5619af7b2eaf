"""C-LSTM (Zhou et al. 2015)."""

from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks.layers import last, windows
from gluetune.methods.small.options import CLstmOptions
from gluetune.tasks.task import Task


class CLstm(Network):
    """The convolution is not pooled: the LSTM reads one step per window."""

    def __init__(self, options: CLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filters = nn.Linear(options.window * width, options.filters)
        self.lstm = nn.LSTM(options.filters, options.units, batch_first=True)
        self.features, self.shortest = options.units, options.window

    def forward(self, text: Text) -> Tensor:
        runs, inside = windows(text.vectors, text.mask, self.shortest)
        return last(self.lstm(self.filters(runs).relu())[0], inside)
