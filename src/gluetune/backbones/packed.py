"""Sequence packing, for the model families that allow it."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.attention import PACKED_ATTENTION, CachedPrefix, KVCache, Packing, Prefill
from gluetune.backbones.hooks import ModelCall, TokenView
from gluetune.backbones.transformer import Transformer
from gluetune.core.batch import Tokens, TokenSequence, on
from gluetune.core.forward import Pass, Site

# In the last block, a token that is not read matters only for its key and its value.
_NEEDED_ONLY_WHERE_READ = frozenset({"query", "attention_out", "ffn_in", "ffn_gate", "ffn_out"})


class PackedTransformer(Transformer):
    """Runs all the sequences of a batch as one long sequence, so that nothing is computed for padding."""

    def _configure(self) -> None:
        self.hf_model.set_attn_implementation(PACKED_ATTENTION)
        config, top = self.hf_model.config, self.top
        self._first_position = config.pad_token_id + 1 if self.family.positions_follow_padding else 0
        self._has_types = hasattr(config, "type_vocab_size")
        head_averages = top == "classifier" and getattr(config, "classifier_pooling", None) == "mean"
        self._averages = top == "mean" or head_averages
        self.reads_first = top == "classifier" and not (head_averages or self.reads_last)
        self._kv_caches: dict[Hashable, KVCache] = {}

    def forward(self, run: Pass) -> Tensor:
        tokens, device = run.batch.source, self.device
        if tokens.prefix or tokens.branches is not None:
            cache = self._kv_cache(run) if tokens.prefix else {}
            return self._run(run, tokens, CachedPrefix(tokens, device, cache))
        return self._run(run, tokens, Packing(tokens, device))

    def _kv_cache(self, run: Pass) -> KVCache:
        """Return the KV cache of the batch's shared prefix, computing it if the prefix has changed.

        Keeping it between batches is safe, because a run that trains has no prefix.
        """
        prefix, device = run.batch.source.prefix, self.device
        key = (prefix, device, self.hf_model.dtype, torch.is_autocast_enabled(device.type))
        if key not in self._kv_caches:
            tokens = Tokens.join([[TokenSequence(prefix, read=[0])]])
            prefill = Prefill(tokens, device)
            self._run(run, tokens, prefill)
            self._kv_caches = {key: prefill.cache}
        return self._kv_caches[key]

    def _run(self, run: Pass, tokens: Tokens, packing: Packing | CachedPrefix) -> Tensor:
        """Call the model once on the packed `tokens`, and return the outputs that are read."""
        device = self.device
        all_tokens = last_block = TokenView(tokens, np.arange(len(tokens.ids)), (1, len(tokens.ids)))
        if self._averages:
            reduce = self._average(tokens.sequence_index, tokens.lengths)
        else:
            read = tokens.read if len(tokens.read) else self._summary_tokens(tokens)
            reduce = self._take(read)
            if self.skips_unread_tokens:
                last_block = all_tokens._replace(places=read, cells=on(device, read), sparse=True)

        def view(site: Site) -> TokenView:
            skips_unread = site.layer == self.depth - 1 and site.kind in _NEEDED_ONLY_WHERE_READ
            return last_block if skips_unread else all_tokens

        positions = self._first_position + len(tokens.prefix) + tokens.position_ids
        inputs = {"input_ids": tokens.ids, "position_ids": positions}
        if self._has_types:
            inputs["token_type_ids"] = tokens.types
        tensors = {name: on(device, values)[None] for name, values in inputs.items()}
        call = ModelCall(run, view, tokens.example_index[None], run.batch.output_example_index)
        return self._call(call, reduce, packing=packing, score_edit=self._editor.score_edit, **tensors)
