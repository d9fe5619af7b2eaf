"""T5 answering in words: the encoder over tight blocks, and one decoder call for several of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from transformers.modeling_outputs import BaseModelOutput

from gluetune.backbones.attention import WITHOUT_FUSED_DROPOUT
from gluetune.backbones.dropout import dropout as drop
from gluetune.backbones.hooks import Frame, View
from gluetune.backbones.lengths import similar_lengths
from gluetune.backbones.padded import Block, PaddedTransformer
from gluetune.backbones.transformer import Top
from gluetune.core.batch import Indices, Tokens
from gluetune.core.forward import Pass, Site, tracking_examples

_ATTENTION = "gluetune_text_to_text"


class TextToTextTransformer(PaddedTransformer):
    """A decoder call has few tokens and reads every weight, so many small calls cost more than one."""

    # Padding costs the decoder only some zeros and a few scores.
    shortest_share = 0.25

    def __init__(
        self, hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        super().__init__(hf_model, tokenizer, top, missing)
        for stack in (hf_model.get_encoder(), hf_model.get_decoder()):
            stack.set_attn_implementation(_ATTENTION)

    def _run_lines(self, run: Pass, lines: Indices) -> tuple[Tensor, Indices]:
        tokens, answers = run.batch.source, run.batch.target
        assert answers is not None
        source, target = self._sources(tokens, lines), self._targets(answers, tokens.example[lines])
        keys = source.view._replace(sparse=True)

        def view(site: Site) -> View:
            return keys if site.stack == "cross" and site.kind in ("key", "value") else target.view

        places, cells = target.find(answers.read)
        logits = self._call(
            Frame(run, view, tokens.example[lines, None], run.batch.output_example_index[places]),
            self._take(cells),
            encoder_outputs=BaseModelOutput(self._encoded(run, lines)),
            attention_mask=source.mask,
            decoder_input_ids=target.fill(answers.ids, self._padding),
            decoder_attention_mask=self._within_lines(target),
        )
        return logits, places

    def _encoded(self, run: Pass, lines: Indices) -> Tensor:
        """`[lines, longest, width]`. They come longest first, so their groups are consecutive."""
        lengths = run.batch.source.lengths[lines]
        blocks = [self._encode(run, lines[group]) for group in similar_lengths(lengths, self.device)]
        return torch.cat([nn.functional.pad(own, (0, 0, 0, lengths[0] - own.shape[1])) for own in blocks])

    def _encode(self, run: Pass, lines: Indices) -> Tensor:
        tokens = run.batch.source
        block, example_index = self._sources(tokens, lines), tokens.example[lines, None]
        with (
            self._editor.during(Frame(run, lambda _: block.view, example_index, example_index)),
            tracking_examples(example_index),
        ):
            encoder = self.hf_model.get_encoder()
            return encoder(block.fill(tokens.ids, self._padding), block.mask).last_hidden_state

    def _targets(self, target: Tokens, examples: Indices) -> Block:
        """One row per example, holding all its candidate answers end to end.

        The encoder's states are then projected for cross-attention once, not once per candidate.
        T5's positions are relative, so a candidate does not notice where in the row it starts.
        """
        lengths = np.bincount(target.example[target.line])
        starts = np.cumsum(lengths) - lengths
        return Block(target, starts[examples], lengths[examples], self.device, left=False)

    def _within_lines(self, block: Block) -> Tensor:
        line = block.fill(block.tokens.line, -1)
        allowed = (line[:, :, None] == line[:, None, :]).tril()[:, None]
        dtype = self.hf_model.dtype
        return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min / 2)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """With dropout, torch's CPU attention widens everything to fp32 and draws a whole float per score."""
    if not (given["dropout"] and query.device.type in WITHOUT_FUSED_DROPOUT):
        return sdpa_attention_forward(module, query, key, value, mask, **given)
    scores = torch.add(given["position_bias"], query @ key.mT, alpha=given["scaling"])
    weights = (scores if mask is None else scores.add_(mask)).softmax(-1).to(value.dtype)
    return (drop(weights, given["dropout"]) @ value).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, eager_mask)
