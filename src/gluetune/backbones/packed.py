"""Sequence packing, for the model families that allow it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.backbones.as_built import AsBuilt
from gluetune.backbones.attention import PACKED_ATTENTION, CachedPrefix, Heads, KVCache, Packing, Prefill
from gluetune.backbones.bert_block import BERT_SHAPED, run_bert_block, run_bert_stack
from gluetune.backbones.compact import is_quantized, widen
from gluetune.backbones.compiling import check_compiler, compiled
from gluetune.backbones.hooks import EMBEDDING_OUTPUT, ModelCall, TokenView
from gluetune.backbones.lengths import round_up
from gluetune.backbones.matmul import kernel_of
from gluetune.backbones.small_batches import PassMasks, drop_alike, is_small
from gluetune.backbones.transformer import Reduce, Transformer
from gluetune.backbones.working_weights import working_weights
from gluetune.core.batch import Tokens, TokenSequence, on
from gluetune.core.forward import EMBEDDINGS, Edit, Pass, Site, TokenwiseEdit

# In the last block, a token that is not read matters only for its key and its value.
_NEEDED_ONLY_WHERE_READ = frozenset({"query", "attention_out", "ffn_in", "ffn_gate", "ffn_out"})
_LINEAR_KINDS = _NEEDED_ONLY_WHERE_READ | {"key", "value"}
_BEFORE_BLOCKS = (EMBEDDINGS, EMBEDDING_OUTPUT)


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
        self._is_bert_shaped = config.model_type in BERT_SHAPED and not getattr(config, "is_decoder", False)
        self._compiles = False
        self._remember_blocks()

    def _remember_blocks(self) -> None:
        """Note the blocks as they are now, and by block the first argument of the function that runs it."""
        blocks = self.family.blocks(self.hf_model) if self._sites else nn.ModuleList()
        parts_of = BERT_SHAPED[self.hf_model.config.model_type] if self._is_bert_shaped else lambda same: same
        self._as_built = AsBuilt(blocks)
        self._blocks: dict[nn.Module, Any] = {block: parts_of(block) for block in blocks}
        self._block_modules = [module for block in blocks for module in block.modules()]

    def keep_blocks(self, kept: Sequence[int]) -> None:
        super().keep_blocks(kept)
        self._remember_blocks()

    @cached_property
    def _edit_modules(self) -> list[nn.Module]:
        edits = (edit for site, edits in self._editor.edits.items() if site != EMBEDDINGS for edit in edits)
        modules = (module for edit in edits if isinstance(edit, nn.Module) for module in edit.modules())
        return list(dict.fromkeys(modules))

    def edit(self, site: Site, edit: Edit) -> None:
        super().edit(site, edit)
        vars(self).pop("_edit_modules", None)

    def compile_blocks(self) -> None:
        weights = [weight for block in self._blocks for weight in block.parameters()]
        is_static = self._sites and self._as_built.holds() and self._edits_are_tokenwise()
        if not is_static or any(map(is_quantized, weights)):
            super().compile_blocks()
        check_compiler(self.device)
        for weight in weights:
            widen(weight)
        self._compiles = True

    def _edits_are_tokenwise(self) -> bool:
        """Return whether every layer inside the blocks is plain, or has only `TokenwiseEdit`s."""
        return not any(map(kernel_of, self._editor.sites_of)) and all(
            isinstance(edit, TokenwiseEdit)
            for site, edits in self._editor.edits.items()
            for edit in edits
            if site != EMBEDDINGS
        )

    def _edits_drop_out(self) -> bool:
        """Return whether an edit draws dropout masks, which would come between those of its block."""
        return any(isinstance(module, nn.Dropout) and module.p for module in self._edit_modules)

    def _is_static(self, run: Pass) -> bool:
        """Return whether the pass's blocks depend on nothing but their input and their parameters.

        Substitution, DP-SGD's tracing and compact weights intercept torch's functions, and must see the
        parameters themselves.
        """
        layers = (
            module for module, (site, *_) in self._editor.sites_of.items() if site.kind != EMBEDDINGS.kind
        )
        weights = [module._parameters.get("weight") for module in layers]
        is_watched = torch.overrides.has_torch_function(weights)
        return not is_watched and run.edits.keys() <= {*_BEFORE_BLOCKS} and self._edits_are_tokenwise()

    def collate(self, tokens: Tokens) -> None:
        if not _needs_tree_attention(tokens):
            self._layout(tokens, native=self._is_bert_shaped, rounded=self._compiles)

    def forward(self, run: Pass) -> Tensor:
        tokens = run.batch.source
        if _needs_tree_attention(tokens):
            attention = CachedPrefix(tokens, self.device, self._kv_cache(run) if tokens.prefix else {})
            return self._run(run, self._make_layout(tokens, attention))
        as_built = self._as_built.holds()
        native = self._is_bert_shaped and as_built
        in_bf16 = native and torch.is_autocast_enabled(self.device.type)
        static = (in_bf16 or self._compiles) and as_built and self._is_static(run)
        compiles = static and self._compiles
        layout = self._layout(tokens, native=native, rounded=compiles)
        if layout.is_small and (static or self._is_static(run)):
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
            small = small and self._edits_are_tokenwise() and not self._edits_drop_out()
            packing = Packing(tokens, self.device, self._heads, rounded=rounded, merged=small)
            layout = self._make_layout(tokens, packing, native=native, rounded=rounded)
            tokens.layouts[key] = layout._replace(is_small=small)
        return tokens.layouts[key]

    def _make_layout(
        self, tokens: Tokens, packing: Packing | CachedPrefix, *, native: bool = False, rounded: bool = False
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

        weights = working_weights([*self._block_modules, *self._edit_modules]) if in_bf16 else []
        forwards = self._forwards(run, native=layout.is_native, in_bf16=in_bf16, compiles=compiles)
        tokens, inputs = layout.real.sequences, layout.inputs | {"score_edit": self._editor.score_edit}
        if layout.is_native:
            blocks = [*self._blocks.values()]
            draws = layout.is_small and self.hf_model.training and drop_alike(blocks)
            inputs["masks"] = PassMasks(blocks, tokens, self._heads) if draws else None
        call = ModelCall(
            run, view, tokens.example_index[None], run.batch.output_example_index, forwards, weights
        )
        return self._call(call, layout.reduce, **inputs)

    def _forwards(self, run: Pass, *, native: bool, in_bf16: bool, compiles: bool) -> dict[nn.Module, Any]:
        """Return the functions that run in place of the `forward` of the blocks, or of their whole stack."""
        if not (native or compiles):
            return {}
        arguments = self._blocks
        forward: Callable[..., Any] = run_bert_block if native else type(next(iter(arguments))).forward
        if compiles:
            # A block that was recomputed in a CUDA graph would free the gradients of the blocks above it.
            replays = in_bf16 and self.device.type == "cuda" and not self.recomputes
            forward = compiled(forward, cuda_graphs=replays)
        elif not self._must_call_each_block(run):
            forward, arguments = run_bert_stack, {self._stack: [*arguments.values()]}
        if in_bf16:
            forward = partial(_from_bf16_states, forward)
        return {module: partial(forward, argument) for module, argument in arguments.items()}

    def _must_call_each_block(self, run: Pass) -> bool:
        """Return whether something wraps the blocks. One hook is the editor's, for `EMBEDDING_OUTPUT`."""
        hooks = sum(len(block._forward_hooks) + len(block._forward_pre_hooks) for block in self._blocks)
        hooks += sum(len(block._backward_hooks) + len(block._backward_pre_hooks) for block in self._blocks)
        is_wrapped = hooks > 1 or "forward" in vars(self._stack)
        return self.recomputes or self.top == "depths" or is_wrapped or EMBEDDING_OUTPUT in run.edits

    @cached_property
    def _stack(self) -> nn.Module:
        """The module that loops over the blocks."""
        return self.hf_model.base_model.get_submodule(self.family.stacks["main"][0].rpartition(".")[0])


def _needs_tree_attention(tokens: Tokens) -> bool:
    return bool(tokens.prefix) or tokens.branches is not None


def _from_bf16_states(
    forward: Callable[..., Any], block: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return forward(block, hidden_states.bfloat16(), *args, **kwargs)
