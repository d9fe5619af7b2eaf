"""In-context learning (Brown et al. 2020)."""

import numpy as np
import torch
from torch import Tensor

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.zeroth_order import IclOptions
from gluetune.readouts.prompted import Prompted


class InContext(Part):
    """Puts labelled training rows before each prompt as demonstrations, and trains nothing.

    The run saves their tokens, so it predicts without its training rows. MeZO's code draws new ones for each
    row. Here one draw serves every row, so a decoder reads it once into a KV cache.
    """

    options: IclOptions
    tokens: Tensor
    lengths: Tensor

    def attach(self, model: Model) -> None:
        self.register_buffer("tokens", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("lengths", torch.zeros(0, dtype=torch.int64))
        self._seed = int(torch.randint(2**62, ()))  # Parts are attached under the run's seed.
        _prompted(model).demonstrations = self._demonstrations

    def prepare(self, model: Model, lesson: Lesson) -> None:
        order = np.random.default_rng(self._seed).permutation(len(lesson.rows))
        drawn = [lesson.rows.examples[row] for row in order[: self.options.demonstrations]]
        solved = _prompted(model).tokenise_demonstrations(drawn, self.options.separator) if drawn else []
        self.tokens = self.tokens.new_tensor([token for ids in solved for token in ids])
        self.lengths = self.lengths.new_tensor([len(ids) for ids in solved])
        lesson.protocol.trained_rows = len(drawn)

    def _demonstrations(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.tokens.split(self.lengths.tolist())] if len(self.lengths) else []


def _prompted(model: Model) -> Prompted:
    assert isinstance(model.readout, Prompted)
    return model.readout
