"""Sequence packing, for the model families that allow it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gluetune.backbones.attention import PACKED_ATTENTION, Attention, Heads, Packing
from gluetune.backbones.blocks import Blocks
from gluetune.backbones.hooks import EMBEDDING_OUTPUT, ModelCall, TokenView
from gluetune.backbones.lengths import round_up
from gluetune.backbones.small_batches import PassMasks, drop_alike, is_small
from gluetune.backbones.transformer import Reduce, Transformer
from gluetune.backbones.tree_attention import CachedPrefix, KVCache, Prefill, needs_tree_attention
from gluetune.backbones.working_weights import working_weights
from gluetune.core.batch import Tokens, TokenSequence, on
from gluetune.core.forward import Edit, Pass, Site

# In the last block, a token that is not read matters only for its key and its value.
_NEEDED_ONLY_WHERE_READ = frozenset({"query", "attention_out", "ffn_in", "ffn_gate", "ffn_out"})
_LINEAR_KINDS = _NEEDED_ONLY_WHERE_READ | {"key", "value"}


class _Layout(NamedTuple):
    """The index tensors of one batch.

    Attributes:
        inputs: The keyword arguments of the Hugging Face model.
        reduce: Selects or pools the hidden states that are read.
        real: The real tokens among the hidden states between blocks.
        computed: The rows that a block's linear layers compute, which include any filler tokens.
        last_block: The rows that the last block computes where only those that are read matter.
        is_native: Whether the blocks run natively, on flat tokens.
        is_small: Whether the batch takes the path of `small_batches`.
    """

    inputs: dict[str, Any]
    reduce: Reduce
    real: TokenView
    computed: TokenView
    last_block: TokenView
    is_native: bool
    is_small: bool = False

    def of(self, tokens: Tokens) -> "_Layout":
        """Return this layout with views of `tokens`, which must equal those that it was made for."""
        real, computed, last_block = (
            view._replace(sequences=tokens) for view in (self.real, self.computed, self.last_block)
        )
        return self._replace(real=real, computed=computed, last_block=last_block)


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
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        self._heads = Heads(heads, getattr(config, "num_key_value_heads", None) or heads, width)
        self._blocks = Blocks(self.hf_model, self.family, self._editor)

    def keep_blocks(self, kept: Sequence[int]) -> None:
        super().keep_blocks(kept)
        was_compiled = self._blocks.is_compiled
        self._blocks = Blocks(self.hf_model, self.family, self._editor)
        self._blocks.is_compiled = was_compiled

    def edit(self, site: Site, edit: Edit) -> None:
        super().edit(site, edit)
        self._blocks.forget_edits()

    def compile_blocks(self) -> None:
        if not self._blocks.can_compile():
            super().compile_blocks()
        self._blocks.compile()

    def collate(self, tokens: Tokens) -> None:
        if not needs_tree_attention(tokens):
            self._layout(tokens, native=self._blocks.is_bert_shaped, rounded=self._blocks.is_compiled)

    def forward(self, run: Pass) -> Tensor:
        tokens = run.batch.source
        if needs_tree_attention(tokens):
            attention = CachedPrefix(tokens, self.device, self._kv_cache(run) if tokens.prefix else {})
            return self._run(run, self._make_layout(tokens, attention))
        blocks = self._blocks
        as_built = blocks.as_built.holds()
        native = blocks.is_bert_shaped and as_built
        in_bf16 = native and torch.is_autocast_enabled(self.device.type)
        static = as_built and (native or blocks.is_compiled) and blocks.are_static(run)
        compiles = static and blocks.is_compiled
        layout = self._layout(tokens, native=native, rounded=compiles)
        if layout.is_small and static:
            # Picking the rows that are read would cost more than it saves.
            layout = layout._replace(last_block=layout.computed)
        return self._run(run, layout, in_bf16=static and in_bf16, compiles=compiles)

    def _kv_cache(self, run: Pass) -> KVCache:
        """Return the KV cache of the batch's shared prefix, computing it if the prefix has changed.

        Keeping it between batches is safe, because a run that trains has no prefix.
        """
        prefix, device = run.batch.source.prefix, self.device
        key = (prefix, device, self.hf_model.dtype, torch.is_autocast_enabled(device.type))
        if key not in self._kv_caches:
            tokens = Tokens.join([[TokenSequence(prefix, read=[0])]])
            prefill = Prefill(tokens, device, self._heads)
            self._run(run, self._make_layout(tokens, prefill))
            self._kv_caches = {key: prefill.cache}
        return self._kv_caches[key]

    def _layout(self, tokens: Tokens, *, native: bool, rounded: bool) -> _Layout:
        """Return the index tensors of `tokens`, which are made once for all the passes over a batch."""
        key = (self, self.device, native, rounded, self.skips_unread_tokens)
        if key not in tokens.layouts:
            small = native and not rounded and is_small(tokens, self._heads, self.device)
            small = small and self._blocks.edits_are_tokenwise() and not self._blocks.edits_drop_out()
            packing = Packing(tokens, self.device, self._heads, rounded=rounded, merged=small)
            layout = self._make_layout(tokens, packing, native=native, rounded=rounded)
            # A cached layout that referred to its tokens would be a reference cycle, and outlive the batch.
            tokens.layouts[key] = layout._replace(is_small=small).of(replace(tokens))
        return tokens.layouts[key].of(tokens)

    def _make_layout(
        self, tokens: Tokens, packing: Attention, *, native: bool = False, rounded: bool = False
    ) -> _Layout:
        """Make the index tensors of `tokens`. With `rounded`, filler tokens round their count up."""
        device, count = self.device, len(tokens.ids)
        total, places = round_up(count) if rounded else count, np.arange(count)
        real = TokenView(tokens, places, (1, total), on(device, places) if total > count else None)
        computed = last_block = TokenView(tokens, places, (total,) if native else (1, total))
        if self._averages:
            sequence_index = np.pad(tokens.sequence_index, (0, total - count), constant_values=-1)
            reduce = self._average(sequence_index, tokens.lengths)
        else:
            read = tokens.read if len(tokens.read) else self._summary_tokens(tokens)
            reduce = self._take(read)
            if self.skips_unread_tokens and not rounded:  # Compiled blocks all share one graph.
                last_block = computed._replace(places=read, cells=on(device, read), sparse=True)
        columns = np.zeros((3, 1, total), np.int64)
        columns[:, 0, :count] = tokens.ids, tokens.position_ids, tokens.types
        columns[1] += self._first_position + len(tokens.prefix)
        ids, positions, types = on(device, columns)
        inputs = {"input_ids": ids, "position_ids": positions, "packing": packing}
        if self._has_types:
            inputs["token_type_ids"] = types
        return _Layout(inputs, reduce, real, computed, last_block, native)

    def _run(self, run: Pass, layout: _Layout, *, in_bf16: bool = False, compiles: bool = False) -> Tensor:
        """Call the model once, and return the outputs that are read.

        Args:
            run: The pass in progress.
            layout: The index tensors of the tokens to run on.
            in_bf16: Whether the blocks run wholly in bf16, on working copies of their weights.
            compiles: Whether the blocks run compiled.
        """
        last = self.depth - 1

        def view(site: Site) -> TokenView:
            if site.kind not in _LINEAR_KINDS:
                return layout.real
            skips_unread = site.layer == last and site.kind in _NEEDED_ONLY_WHERE_READ
            return layout.last_block if skips_unread else layout.computed

        weights = working_weights(self._blocks.modules()) if in_bf16 else []
        forwards = self._blocks.forwards(
            native=layout.is_native,
            in_bf16=in_bf16,
            compiles=compiles,
            recomputes=self.recomputes,
            one_by_one=self.top == "depths" or EMBEDDING_OUTPUT in run.edits,
        )
        tokens, inputs = layout.real.sequences, layout.inputs | {"score_edit": self._editor.score_edit}
        if layout.is_native:
            blocks = [*self._blocks.arguments.values()]
            draws = layout.is_small and self.hf_model.training and drop_alike(blocks)
            inputs["masks"] = PassMasks(blocks, tokens, self._heads) if draws else None
        call = ModelCall(
            run, view, tokens.example_index[None], run.batch.output_example_index, forwards, weights
        )
        return self._call(call, layout.reduce, **inputs)
