"""STM: teacher-student embedding distillation (Shin et al. 2019).

A small CNN learns a teacher's logits, and reads word vectors that a network has projected to a much smaller
width. The projection starts as the encoder of an autoencoder of the vectors, and an export folds it into the
table. This CNN pools over the whole text.
"""

from typing import cast

import torch
from torch import nn

from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.small.backbone import vectors_of

_STEPS, _WORDS_PER_STEP, _RATE = 300, 256, 3e-3


class Stm(Part):
    """Pretrains the projection of the word vectors as an autoencoder, unless the run is a warm start."""

    def prepare(self, model: Model, lesson: Lesson) -> None:
        vectors = vectors_of(model)
        table, encoder = vectors.table.detach(), vectors.projection
        if not encoder or lesson.protocol.warm_starts:
            return
        units = cast(nn.Linear, encoder[0]).out_features
        decoder = nn.Sequential(nn.Linear(vectors.width, units), nn.ReLU(), nn.Linear(units, table.shape[1]))
        autoencoder = nn.Sequential(encoder, decoder.to(table.device))
        optimiser = torch.optim.Adam(autoencoder.parameters(), _RATE)
        for _ in range(min(_STEPS, len(table))):
            batch = table[torch.randint(len(table), (_WORDS_PER_STEP,))]
            nn.functional.mse_loss(autoencoder(batch), batch).backward()
            optimiser.step()
            optimiser.zero_grad()
