"""Teacher-student embedding distillation (Shin et al. 2019). Its CNN pools over the whole text."""

from typing import cast

import torch
from torch import nn

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.small.backbone import vectors_of

_STEPS, _WORDS_PER_STEP, _RATE = 300, 256, 3e-3


class Stm(Part):
    """The projection starts as the first half of an autoencoder of the table. Exports fold it in."""

    def prepare(self, model: Model, lesson: Lesson) -> None:
        vectors = vectors_of(model)
        table, encoder = vectors.table.detach(), vectors.projection
        if not encoder or lesson.protocol.warm_starts:
            return
        units = cast(nn.Linear, encoder[0]).out_features
        decoder = nn.Sequential(nn.Linear(vectors.width, units), nn.ReLU(), nn.Linear(units, table.shape[1]))
        both = nn.Sequential(encoder, decoder.to(table.device))
        optimiser = torch.optim.Adam(both.parameters(), _RATE)
        for _ in range(min(_STEPS, len(table))):
            rows = table[torch.randint(len(table), (_WORDS_PER_STEP,))]
            nn.functional.mse_loss(both(rows), rows).backward()
            optimiser.step()
            optimiser.zero_grad()
