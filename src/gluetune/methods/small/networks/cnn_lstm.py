"""Three networks that combine a convolution with an LSTM: RNF, C-LSTM and BLSTM-2DCNN."""

import torch
from torch import Tensor, nn

from gluetune.methods.small.backbone import Network, Text
from gluetune.methods.small.networks import layers
from gluetune.methods.small.options import Blstm2dOptions, CLstmOptions, RnfOptions
from gluetune.tasks.task import Task

_KERNEL, _POOL = 3, 2
_MIN_FEATURES = 8


class Rnf(Network):
    """Recurrent neural filters (Yang 2018): a CNN whose filter is an LSTM, max-pooled over the windows.

    The LSTM reads each window from a zero state, and its last state is the window's feature. Unlike the
    paper's, it has no dropout inside the recurrence.
    """

    def __init__(self, options: RnfOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filter = nn.LSTM(width, options.units, batch_first=True)
        self.features, self.shortest = options.units, options.window

    def by_window(self, text: Text) -> tuple[Tensor, Tensor]:
        """Return the feature of every window, `[sequences, windows, units]`, and which windows are real."""
        if not layers.shares_input_products(text.vectors):
            spans, valid = layers.windows(text.vectors, text.mask, self.shortest)
            states, _ = self.filter(spans.flatten(0, 1).unflatten(1, (self.shortest, -1)))
            return states[:, -1].unflatten(0, valid.shape), valid
        gates = layers.input_gates(self.filter, text.vectors.transpose(0, 1))
        valid = layers.window_mask(text.mask, self.shortest)
        state: layers.State = ()
        for start in range(self.shortest):
            state = layers.lstm_step(self.filter, gates[start : start + valid.shape[1]], state)
        return state[0].transpose(0, 1), valid

    def forward(self, text: Text) -> Tensor:
        if self.options.padding:
            text = text.zero_padded(self.shortest - 1)
        return layers.max_pool(*self.by_window(text))


class CLstm(Network):
    """C-LSTM (Zhou et al. 2015): an LSTM that reads a ReLU convolution's outputs, one step per window.

    The convolution is not pooled, and the features are the LSTM's last state.
    """

    def __init__(self, options: CLstmOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.filters = nn.Linear(options.window * width, options.filters)
        self.lstm = nn.LSTM(options.filters, options.units, batch_first=True)
        self.features, self.shortest = options.units, options.window

    def forward(self, text: Text) -> Tensor:
        spans, valid = layers.windows(text.vectors, text.mask, self.shortest)
        return layers.last_state(self.lstm(self.filters(spans).relu())[0], valid)


class Blstm2dCnn(Network):
    """BLSTM-2DCNN (Zhou et al. 2016): a two-dimensional CNN over the states of a BiLSTM.

    The sum of the two directions is an image of positions by units, which goes through 3×3 filters, 2×2 max
    pooling and a linear layer. That layer has weights for a text of the full `length`. The rows past a text's
    end count as zero, so they are never computed.
    """

    shortest = _KERNEL + _POOL - 1

    def __init__(self, options: Blstm2dOptions, width: int, task: Task) -> None:
        super().__init__(options, width, task)
        self.lstm = layers.BidirectionalLstm(width, options.units)
        self.filters = nn.Conv2d(1, options.filters, _KERNEL)
        self.features = max(len(task.classes), _MIN_FEATURES)
        columns = (options.units - _KERNEL + 1) // _POOL
        rows = options.length // _POOL + self.shortest
        self.flat = nn.Parameter(torch.zeros(rows, self.features, columns * options.filters))

    def pooled(self, text: Text) -> Tensor:
        """Return the pooled feature maps, `[sequences, filters, rows, columns]`, zero past a text's end."""
        image = (torch.add(*self.lstm(text.vectors, text.mask)) * text.mask[..., None])[:, None]
        convolved = self.filters(image.to(memory_format=torch.channels_last))
        maps = nn.functional.max_pool2d(convolved, _POOL).relu()
        rows = torch.arange(maps.shape[2], device=maps.device)
        valid = (_POOL * rows + self.shortest <= text.mask.sum(1, keepdim=True)) | (rows == 0)
        return maps * valid[:, None, :, None]

    def forward(self, text: Text) -> Tensor:
        rows = self.pooled(text).permute(2, 0, 3, 1).flatten(2)
        return (rows @ self.flat[: rows.shape[0]].mT).sum(0) / rows.shape[2] ** 0.5
