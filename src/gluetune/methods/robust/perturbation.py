"""Forward passes with perturbed embeddings, which SMART and R3F compare with the clean pass."""

import torch
from torch import Tensor

from gluetune.backbones.hooks import EMBEDDING_OUTPUT
from gluetune.core.batch import on
from gluetune.core.forward import EMBEDDINGS, Layer, Pass, Where
from gluetune.core.model import Model
from gluetune.methods.transformer import transformer_of


@torch.no_grad()
def word_embeddings(model: Model, run: Pass) -> Tensor:
    """Return the word embeddings of the batch of `run`, `[tokens, width]`, without a gradient."""
    return model.backbone.embed(on(model.device, run.batch.source.ids))


def reduce_by_example(values: Tensor, run: Pass, reduction: str) -> Tensor:
    """Reduce `values`, `[tokens]`, over each example, and give each token its example's result.

    Returns:
        `[tokens, 1]`.
    """
    example_index = run.batch.source.example_index
    return run.batch.by_example(values, example_index, reduction)[on(values.device, example_index), None]


def embedding_rms(embedded: Tensor, run: Pass) -> Tensor:
    """Return, for each token, the root mean square of its example's embeddings, `[tokens, 1]`."""
    return reduce_by_example(embedded.square().mean(-1), run, "mean").sqrt()


def perturbed_scores(delta: Tensor, model: Model, run: Pass) -> Tensor:
    """Return the scores with `delta` added to the word embeddings, under the dropout masks of `run`."""

    def perturb(embed: Layer, ids: Tensor, where: Where) -> Tensor:
        return embed(ids) + delta[where.tokens]

    return model(run.batch, dropout=run.dropout, edits={EMBEDDINGS: perturb}).scores


def perturbed_scores_after_norm(delta: Tensor, model: Model, run: Pass) -> Tensor:
    """Return the scores with `delta` added after the embedding LayerNorm, under the dropout masks of `run`.

    In a family without that LayerNorm, `delta` is multiplied by each token's RMS, so that it keeps the
    proportion to the states that it would have in BERT.
    """
    normalised = transformer_of(model).family.normalises_embeddings

    def perturb(_identity: Layer, states: Tensor, where: Where) -> Tensor:
        size = 1.0 if normalised else states.detach().square().mean(-1, keepdim=True).sqrt()
        return states + size * delta[where.tokens]

    return model(run.batch, dropout=run.dropout, edits={EMBEDDING_OUTPUT: perturb}).scores
