"""All of a batch's lines as one sequence, so that no product is spent on padding."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gluetune.backbones.attention import PACKED_ATTENTION, Continuing, KVCache, Packing, Prefill
from gluetune.backbones.hooks import Frame, View
from gluetune.backbones.transformer import Top, Transformer
from gluetune.core.batch import Indices, Tokens, TokenSequence, on
from gluetune.core.forward import Pass, Site

# In the last block, a token that is not read matters only for its key and its value.
_NEEDED_ONLY_WHERE_READ = frozenset({"query", "attention_out", "ffn_in", "ffn_gate", "ffn_out"})


class PackedTransformer(Transformer):
    def __init__(
        self, hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        super().__init__(hf_model, tokenizer, top, missing)
        hf_model.set_attn_implementation(PACKED_ATTENTION)
        config = hf_model.config
        self._first_position = config.pad_token_id + 1 if self.family.positions_follow_padding else 0
        self._has_types = hasattr(config, "type_vocab_size")
        stock_mean = top == "classifier" and getattr(config, "classifier_pooling", None) == "mean"
        self._averages = top == "mean" or stock_mean
        self.reads_first = top == "classifier" and not (stock_mean or self.reads_last)
        self._pasts: dict[Hashable, KVCache] = {}

    def forward(self, run: Pass) -> Tensor:
        tokens, device = run.batch.source, self.device
        packing = Continuing(tokens, device, self._past(run)) if tokens.prefix else Packing(tokens, device)
        return self._run(run, tokens, packing)

    def _past(self, run: Pass) -> KVCache:
        """The last prefix is kept from batch to batch. That is sound because no run that trains has one."""
        prefix, device = run.batch.source.prefix, self.device
        key = (prefix, device, self.hf_model.dtype, torch.is_autocast_enabled(device.type))
        if key not in self._pasts:
            tokens = Tokens.join([[TokenSequence(prefix, read=[0])]])
            self._run(run, tokens, remembering := Prefill(tokens, device))
            self._pasts = {key: remembering.past}
        return self._pasts[key]

    def _run(self, run: Pass, tokens: Tokens, packing: Packing | Continuing) -> Tensor:
        device = self.device
        everything = last_block = View(tokens, np.arange(len(tokens.ids)), (1, len(tokens.ids)))
        if self._averages:
            reduce = self._average(tokens.line, tokens.lengths)
        else:
            read = self._read(tokens)
            reduce = self._take(read)
            if self.skips_unread_tokens:
                last_block = everything._replace(places=read, cells=on(device, read), sparse=True)

        def view(site: Site) -> View:
            spared = site.layer == self.depth - 1 and site.kind in _NEEDED_ONLY_WHERE_READ
            return last_block if spared else everything

        positions = self._first_position + len(tokens.prefix) + tokens.position_ids
        inputs = {"input_ids": tokens.ids, "position_ids": positions}
        if self._has_types:
            inputs["token_type_ids"] = tokens.types
        tensors = {name: on(device, values)[None] for name, values in inputs.items()}
        frame = Frame(run, view, tokens.example_index[None], run.batch.output_example_index)
        return self._call(frame, reduce, packing=packing, score_edit=self._editor.score_edit, **tensors)

    def _read(self, tokens: Tokens) -> Indices:
        if len(tokens.read):
            return tokens.read
        return (
            tokens.starts + tokens.lengths - 1
            if self.reads_last
            else tokens.starts + tokens.num_virtual_tokens
        )
