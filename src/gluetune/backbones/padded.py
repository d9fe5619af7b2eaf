"""Lines in a few padded blocks of similar length, for the families that cannot be packed."""

import inspect
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gluetune.backbones.hooks import Frame, View
from gluetune.backbones.lengths import TIGHT, equal_lengths, grid, similar_lengths
from gluetune.backbones.transformer import Top, Transformer
from gluetune.core.batch import Indices, Tokens, on
from gluetune.core.forward import Pass


class Block:
    """Spans of flat tokens, each padded to the longest."""

    def __init__(
        self,
        tokens: Tokens,
        starts: Indices,
        lengths: Indices,
        device: torch.device,
        left: bool,
        width: int = 0,
    ):
        self.tokens = tokens
        self.device = device
        self.cell_tokens, self.real = grid(starts, lengths, left=left, width=width)
        self.real_cells = np.flatnonzero(self.real)

    def fill(self, values: Indices, padding: int) -> Tensor:
        return on(self.device, np.where(self.real, values[self.cell_tokens], padding))

    @cached_property
    def mask(self) -> Tensor:
        return on(self.device, self.real.astype(np.int64))

    @cached_property
    def view(self) -> View:
        return View(
            self.tokens, self.cell_tokens[self.real], self.real.shape, on(self.device, self.real_cells)
        )

    def find(self, wanted: Indices) -> tuple[Indices, Indices]:
        """Which of the `wanted` flat tokens this block holds, and in which cells."""
        cell_of = np.full(len(self.tokens.ids), -1)
        cell_of[self.cell_tokens[self.real]] = self.real_cells
        held = np.flatnonzero(cell_of[wanted] >= 0)
        return held, cell_of[wanted[held]]


class PaddedTransformer(Transformer):
    shortest_share = TIGHT

    def __init__(
        self, hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        super().__init__(hf_model, tokenizer, top, missing)
        config = hf_model.config
        self._padding = getattr(config, "pad_token_id", None) or 0
        takes_types = "token_type_ids" in inspect.signature(hf_model.forward).parameters
        typed = "token_type_ids" in tokenizer.model_input_names
        self._has_types = typed and takes_types and getattr(config, "type_vocab_size", 2) > 1
        self._pads_left = top == "classifier" and getattr(config, "summary_type", None) == "last"
        self._rigid = self.family.rigid_length(config) if self.family.rigid_length else None
        self._masks = "attention_mask" in inspect.signature(hf_model.forward).parameters

    def forward(self, run: Pass) -> Tensor:
        if self.hf_model.training and self.device.type == "mps":
            self._use_eager_attention()
        lengths = run.batch.source.lengths
        groups = (
            equal_lengths(lengths)
            if self._rigid == 0
            else similar_lengths(lengths, self.device, self.shortest_share)
        )
        outputs, places = zip(*(self._run_lines(run, lines) for lines in groups), strict=True)
        return torch.cat(outputs).index_select(0, on(self.device, np.argsort(np.concatenate(places))))

    def _use_eager_attention(self) -> None:
        """On MPS, torch's fused attention refuses dropout whenever none of its inputs needs a gradient."""
        for module in self.hf_model.modules():  # T5's stacks have their own copies of the config.
            if isinstance(module, PreTrainedModel) and module.config._attn_implementation == "sdpa":
                module.set_attn_implementation("eager")

    def _run_lines(self, run: Pass, lines: Indices) -> tuple[Tensor, Indices]:
        """The outputs for some of the batch's lines, and their places among all its outputs."""
        tokens = run.batch.source
        source = self._sources(tokens, lines)
        inputs = {"input_ids": source.fill(tokens.ids, self._padding)}
        if self._masks:
            inputs["attention_mask"] = source.mask
        if self._has_types:
            inputs["token_type_ids"] = source.fill(tokens.types, 0)
        frame = Frame(run, lambda _: source.view, tokens.example[lines, None], tokens.example[lines])
        if self.top == "mean":
            line = np.where(source.real, np.arange(len(lines))[:, None], -1).ravel()
            return self._call(frame, self._average(line, tokens.lengths[lines]), **inputs), lines
        if self.top != "classifier":
            read = tokens.read
        elif self.reads_last:
            read = tokens.starts + tokens.lengths - 1
        elif (
            tokens.num_virtual_tokens and not self._pads_left and not self.hf_model.config.is_encoder_decoder
        ):
            read = (
                tokens.starts + tokens.num_virtual_tokens
            )  # The stock head would read the prompt's first row.
        else:
            return self._call(frame, None, **inputs), lines
        places, cells = source.find(read)
        frame = frame._replace(read_owners=run.batch.output_example_index[places])
        return self._call(frame, self._take(cells), **inputs), places

    def _sources(self, tokens: Tokens, lines: Indices) -> Block:
        return Block(
            tokens,
            tokens.starts[lines],
            tokens.lengths[lines],
            self.device,
            self._pads_left,
            self._rigid or 0,
        )
