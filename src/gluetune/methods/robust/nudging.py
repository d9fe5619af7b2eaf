"""Passes at slightly other embeddings."""

import torch
from torch import Tensor

from gluetune.core.batch import on
from gluetune.core.model import Model
from gluetune.core.passes import EMBEDDINGS, Layer, Pass, Where


@torch.no_grad()
def embeddings(model: Model, run: Pass) -> Tensor:
    return model.backbone.embed(on(model.device, run.batch.source.ids))


def over_example(values: Tensor, run: Pass, reduction: str) -> Tensor:
    """[T, 1], for each token the reduction of `values` over its example."""
    owners = run.batch.source.owners
    return run.batch.by_example(values, owners, reduction)[on(values.device, owners), None]


def spread(embedded: Tensor, run: Pass) -> Tensor:
    """ρ, the RMS of each token's example."""
    return over_example(embedded.square().mean(-1), run, "mean").sqrt()


def scores_at(delta: Tensor, model: Model, run: Pass) -> Tensor:
    """With `delta` added to the source's embeddings, and the dropout masks of `run`."""

    def nudge(embed: Layer, ids: Tensor, where: Where) -> Tensor:
        return embed(ids) + delta[where.tokens]

    return model(run.batch, dropout=run.dropout, edits={EMBEDDINGS: nudge}).scores
