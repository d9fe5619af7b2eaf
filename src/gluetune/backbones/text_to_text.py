"""The backbone of encoder-decoders such as T5, when they answer in words."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from transformers.modeling_outputs import BaseModelOutput

from gluetune.backbones.attention import WITHOUT_FUSED_DROPOUT, additive_mask
from gluetune.backbones.dropout import dropout as drop
from gluetune.backbones.hooks import ModelCall, TokenView
from gluetune.backbones.lengths import grid, similar_lengths
from gluetune.backbones.padded import Block, PaddedTransformer
from gluetune.core.batch import Indices, Tokens
from gluetune.core.forward import Pass, Site, tracking_examples

_ATTENTION = "gluetune_text_to_text"


class TextToTextTransformer(PaddedTransformer):
    """Runs the encoder on tightly padded blocks, and the decoder once for several of those blocks.

    A decoder call has few tokens and reads every weight, so one large call is cheaper than many small ones.
    """

    # Groups may mix lengths freely, because padding costs the decoder only a few attention scores.
    min_length_ratio = 0.25

    def _configure(self) -> None:
        super()._configure()
        for stack in (self.hf_model.get_encoder(), self.hf_model.get_decoder()):
            stack.set_attn_implementation(_ATTENTION)

    def _run_group(self, run: Pass, group: Indices) -> tuple[Tensor, Indices]:
        tokens, answers = run.batch.source, run.batch.target
        assert answers is not None
        source, target = self._source_block(tokens, group), self._target_block(answers, tokens.example[group])
        keys = source.view._replace(sparse=True)

        def view(site: Site) -> TokenView:
            return keys if site.stack == "cross" and site.kind in ("key", "value") else target.view

        places, cells = target.find(answers.read)
        logits = self._call(
            ModelCall(run, view, tokens.example[group, None], run.batch.output_example_index[places]),
            self._take(cells),
            encoder_outputs=BaseModelOutput(self._encoder_states(run, group)),
            attention_mask=source.mask,
            decoder_input_ids=target.fill(answers.ids, self._padding),
            decoder_attention_mask=self._candidate_mask(target),
        )
        return logits, places

    def _encoder_states(self, run: Pass, group: Indices) -> Tensor:
        """Return the encoder's output, `[sequences, longest, width]`, for a group sorted longest first."""
        lengths = run.batch.source.lengths[group]
        blocks = [self._encode(run, group[subset]) for subset in similar_lengths(lengths, self.device)]
        return torch.cat([nn.functional.pad(x, (0, 0, 0, lengths[0] - x.shape[1])) for x in blocks])

    def _encode(self, run: Pass, group: Indices) -> Tensor:
        tokens = run.batch.source
        block, example_index = self._source_block(tokens, group), tokens.example[group, None]
        call = ModelCall(run, lambda _: block.view, example_index, example_index)
        with self._editor.during(call, self.device), tracking_examples(example_index):
            encoder = self.hf_model.get_encoder()
            return encoder(block.fill(tokens.ids, self._padding), block.mask).last_hidden_state

    def _target_block(self, target: Tokens, examples: Indices) -> Block:
        """Return the decoder's input, with one row per example that packs all its candidate answers.

        The encoder's states are then projected for cross-attention once, not once per candidate. T5's
        positions are relative, so a candidate does not notice where in the row it starts.
        """
        lengths = np.bincount(target.example[target.sequence_index])
        starts = np.cumsum(lengths) - lengths
        return Block(target, grid(starts[examples], lengths[examples]), self.device)

    def _candidate_mask(self, block: Block) -> Tensor:
        """Return the causal mask that keeps the candidate answers in one decoder row apart."""
        index = block.fill(block.tokens.sequence_index, -1)
        return additive_mask((index[:, :, None] == index[:, None, :]).tril()[:, None], self.hf_model.dtype)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute T5's attention with the faster dropout, since torch's fused one is slow on a CPU."""
    if not (kwargs["dropout"] and query.device.type in WITHOUT_FUSED_DROPOUT):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    scores = torch.add(kwargs["position_bias"], query @ key.mT, alpha=kwargs["scaling"])
    weights = (scores if mask is None else scores.add_(mask)).softmax(-1).to(value.dtype)
    return (drop(weights, kwargs["dropout"]) @ value).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, eager_mask)
