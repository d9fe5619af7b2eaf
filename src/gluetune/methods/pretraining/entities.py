"""ERNIE's objective (Zhang et al. 2019): masked language modelling, and a denoising entity auto-encoder.

Mentions are linked before any token is masked. Of the links, 15% are then hidden and 5% are replaced. Each
linked token must pick its entity from those of the batch, by the dot product with its projected state.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gluetune.backbones.hooks import ModelCall
from gluetune.backbones.padded import PaddedTransformer
from gluetune.backbones.transformer import Reduce, Transformer
from gluetune.core.batch import Batch, on
from gluetune.core.forward import EMBEDDINGS, Pass
from gluetune.messages import Notice
from gluetune.methods.pretraining import TOKENS, EntityOptions
from gluetune.methods.pretraining.objectives import Corrupted, Target, WithFirstStates, sampled
from gluetune.tasks.task import Example

_TOKENS, _ENTITIES = range(2)


class LinkedTransformer(PaddedTransformer):
    """Hands ERNIE the links that the objective chose, which travel as the sequences' `branches`."""

    def _call(self, call: ModelCall, reduce: Reduce | None, **inputs: Any) -> Tensor:
        view = call.view(EMBEDDINGS)
        assert view.sequences.branches is not None
        links = view.scatter(on(self.device, view.sequences.branches[view.places, None]))
        return super()._call(call, reduce, links=links[..., 0], **inputs)


class Entities(WithFirstStates):
    """A target of the entity term names a position of its sequence, and not one of its outputs."""

    terms = (TOKENS, "entities")
    options: EntityOptions

    def load_backbone(self) -> Transformer:
        hf_model, missing = self._pretrained.load_hf_model(self.top, new_head=True)
        return LinkedTransformer(hf_model, self.tokenizer, self.top, missing)

    def attach(self, backbone: Any) -> None:
        super().attach(backbone)
        self._encoder: list[Any] = [backbone.hf_model.base_model]  # In a list, so that it is no submodule.
        self.projection = nn.Linear(self._pretrained.width, self._pretrained.config.entity_size)

    def notices(self, passages: Sequence[Example]) -> list[Notice]:
        texts = self._builder.tokenise([row.fields["text"] for row in sampled(passages)])
        if any(self._encoder[0].linker(torch.tensor([ids])).any() for ids in texts if ids):
            return super().notices(passages)
        message = (
            f"None of the {len(texts):,} passages that were sampled mentions an entity, so the model learns "
            "little or nothing of them. Check that the table spells its names as the text does."
        )
        return [*super().notices(passages), Notice("no_mentions", message)]

    def _corrupt(self, ids: list[int], rng: Generator) -> Corrupted:
        (masked,), targets, _ = super()._corrupt(ids, rng)
        whole = self._builder.add_special_tokens([ids]).ids
        links = self._encoder[0].linker(torch.tensor([whole]))[0].numpy()
        places = np.flatnonzero(links)
        entities = [Target(_ENTITIES, int(at), int(links[at])) for at in places]
        fate, hidden = rng.random(len(places)), self.options.hidden
        others = rng.integers(1, 1 + self._pretrained.config.num_entities, len(places))
        links[places] = np.select(
            [fate < hidden, fate < hidden + self.options.replaced], [0, others], links[places]
        )
        return Corrupted([masked._replace(branches=links.tolist())], [*targets, *entities])

    def forward(self, outputs: Tensor, batch: Batch) -> Tensor:
        _, term, output, token = batch.columns["picks"]
        is_token = term == _TOKENS
        losses = cross_entropy(outputs[output * is_token], token * is_token, reduction="none")
        return self._by_term(losses * is_token, batch)

    def term_losses(self, run: Pass) -> Tensor:
        batch = run.batch
        example, term, output, entity = batch.columns["picks"]
        linked = (term == _ENTITIES).nonzero()[:, 0]
        if not len(linked):
            return run.scores
        # A pick counts from its example's first output, and here it must count from the first token.
        first_outputs = np.searchsorted(batch.output_example_index, np.arange(len(batch)))
        offsets = on(output.device, batch.source.starts - first_outputs)
        states = self.last_states(run)[(output + offsets[example])[linked]]
        candidates, gold = entity[linked].unique(return_inverse=True)
        scores = self.projection(states) @ self._encoder[0].entity_vectors[candidates].T
        losses = scores.new_zeros(len(term)).index_copy(
            0, linked, cross_entropy(scores, gold, reduction="none")
        )
        return run.scores + self._by_term(losses, batch)
