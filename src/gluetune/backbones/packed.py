"""All of a batch's lines as one sequence, so that no product is spent on padding."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gluetune.backbones import flash
from gluetune.backbones.attention import PACKED_ATTENTION, Continuing, Packing, Past, Remembering
from gluetune.backbones.editing import Frame, View
from gluetune.backbones.transformer import Top, Transformer, averaging, taking
from gluetune.core.batch import Batch, Indices, Line, Tokens, on
from gluetune.core.passes import Pass, Site

_STOCK_INPUTS = ("input_ids", "position_ids", "token_type_ids")
# In the last block, a token that is not read matters only for its key and its value.
_NEEDED_ONLY_WHERE_READ = frozenset({"query", "attention_out", "ffn_in", "ffn_gate", "ffn_out"})


class PackedTransformer(Transformer):
    def __init__(
        self, stock: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        super().__init__(stock, tokenizer, top, missing)
        stock.set_attn_implementation(PACKED_ATTENTION)
        config = stock.config
        self._first_position = config.pad_token_id + 1 if self.family.positions_follow_padding else 0
        self._has_types = hasattr(config, "type_vocab_size")
        stock_mean = top == "classifier" and getattr(config, "classifier_pooling", None) == "mean"
        self._averages = top == "mean" or stock_mean
        self.reads_first = top == "classifier" and not (stock_mean or self.reads_last)
        self._pasts: dict[Hashable, Past] = {}

    @property
    def replayable(self) -> bool:
        config = self.stock.config
        head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return not self.recomputes and flash.serves(self.device, head_width)

    def steadied(self, batch: Batch) -> Batch:
        tokens = batch.source.filled()
        return replace(batch, source=tokens, columns={**batch.columns, **self._lay_out(tokens)})

    def forward(self, run: Pass) -> Tensor:
        batch, tokens = run.batch, run.batch.source
        layout = batch.columns if "bounds" in batch.columns else self._lay_out(tokens)
        if tokens.prefix:
            return self._run(run, tokens, layout, Continuing(tokens, self.device, self._past(run)))
        outputs = self._run(run, tokens, layout, Packing(tokens, layout["bounds"]))
        return outputs[: len(batch.output_owners)]  # The rest are the filler's.

    def _past(self, run: Pass) -> Past:
        """The last prefix is kept from batch to batch. That is sound because no run that trains has one."""
        prefix, device = run.batch.source.prefix, self.device
        key = (prefix, device, self.stock.dtype, torch.is_autocast_enabled(device.type))
        if key not in self._pasts:
            tokens = Tokens.join([[Line(prefix, read=[0])]])
            layout = self._lay_out(tokens)
            self._run(run, tokens, layout, remembering := Remembering(tokens, layout["bounds"]))
            self._pasts = {key: remembering.past}
        return self._pasts[key]

    def _lay_out(self, tokens: Tokens) -> dict[str, Tensor]:
        """All that the device is told of the tokens."""
        arrays = {
            "input_ids": tokens.ids,
            "position_ids": self._first_position + len(tokens.prefix) + tokens.told_positions,
            "bounds": np.append(tokens.starts, len(tokens.ids)).astype(np.int32),
        }
        if self._has_types:
            arrays["token_type_ids"] = tokens.types
        if self._averages:
            arrays |= {"line": tokens.line, "lengths": tokens.lengths}
        else:
            arrays["read"] = self._read(tokens)
        device = self.device
        return {name: on(device, values) for name, values in arrays.items()}

    def _run(
        self, run: Pass, tokens: Tokens, layout: Mapping[str, Tensor], packing: Packing | Continuing
    ) -> Tensor:
        everything = last_block = View(tokens, np.arange(len(tokens.ids)), (1, len(tokens.ids)))
        reduce = averaging(layout["line"], layout["lengths"]) if self._averages else taking(layout["read"])
        if self.skips_unread_tokens and not self._averages:
            last_block = everything._replace(places=self._read(tokens), cells=layout["read"], sparse=True)

        def view(site: Site) -> View:
            spared = site.layer == self.depth - 1 and site.kind in _NEEDED_ONLY_WHERE_READ
            return last_block if spared else everything

        inputs = {name: layout[name][None] for name in _STOCK_INPUTS if name in layout}
        frame = Frame(run, view, tokens.owners[None], run.batch.output_owners)
        return self._call(frame, reduce, packing=packing, score_edit=self._editor.score_edit, **inputs)

    def _read(self, tokens: Tokens) -> Indices:
        if len(tokens.read):
            return tokens.read
        return tokens.starts + tokens.lengths - 1 if self.reads_last else tokens.starts + tokens.slots
