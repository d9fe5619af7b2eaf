"""The base class of the packed and the padded transformer backbones."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from gluetune.backbones.compact import is_quantized, widen
from gluetune.backbones.discovery import find_family
from gluetune.backbones.dropout import use_cheap_dropout
from gluetune.backbones.hooks import Editor, ModelCall
from gluetune.core.batch import Indices, Tokens, on
from gluetune.core.forward import EMBEDDINGS, Edit, Site, Where, set_example_index, tracking_examples, upcast
from gluetune.core.interfaces import Backbone
from gluetune.core.projection import Projection
from gluetune.errors import UsageError

#: Which outputs the backbone returns. `Transformer` describes each.
Top = Literal["classifier", "mean", "states", "depths", "masked", "causal", "seq2seq"]

#: Reduces the hidden states of one call, `[cells, width]`, to the rows that go on to the model's head.
Reduce = Callable[[Tensor], Tensor]


class Transformer(Backbone):
    """A backbone around a Hugging Face model, whose head runs only on the hidden states that are read.

    Attributes:
        top: Which outputs it returns. For each sequence, `classifier` gives the input of the classification
            head's last layer, and `mean` the mean hidden state. For each position read, `states` gives the
            last hidden state, `depths` those of all layers side by side, and `masked`, `causal` or `seq2seq`
            a language model's logits.
        reads_first: Whether the head is known to read only each sequence's first token.
        reads_last: Whether the head reads each sequence's last token, as a decoder's does.
    """

    reads_first = False

    def __init__(
        self, hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        """Wrap and freeze `hf_model`. `missing` names the weights that its checkpoint lacked."""
        super().__init__()
        self.hf_model = hf_model.requires_grad_(False)
        self.tokenizer = tokenizer
        self.top = top
        self.family = find_family(hf_model)
        # A decoder's head is bypassed, since it finds a sequence's end by a token id that text can contain.
        self.reads_last = top == "classifier" and hasattr(hf_model, "score")
        self._last_layer = [_detach_last_layer(hf_model)] if top == "classifier" else []
        self.altered = {self._name(path) for path in missing} & self.weights().keys()
        self._uses_dropout = True
        self._find_sites()
        use_cheap_dropout(hf_model)
        self._configure()

    @abstractmethod
    def _configure(self) -> None:
        """Adapt the Hugging Face model to the subclass's way of laying tokens out."""

    def _find_sites(self) -> None:
        self._sites = self.family.locate(self.hf_model)
        editable = dict(self._sites)
        if editable:
            editable[EMBEDDINGS] = Projection(self.word_embeddings)
        self._editor = Editor(editable, self.family.blocks(self.hf_model)[0] if editable else None)

    @property
    def depth(self) -> int:
        return self.hf_model.config.get_text_config().num_hidden_layers

    def keep_blocks(self, kept: Sequence[int]) -> None:
        """Delete every block whose index is not in `kept`. This must be called before any edit."""
        self._editor.release()
        blocks, config = self.family.blocks(self.hf_model), self.hf_model.config
        for layer in reversed(range(len(blocks))):
            if layer not in kept:
                del blocks[layer]
        if types := getattr(config, "layer_types", None):
            config.layer_types = [types[layer] for layer in kept]
        config.num_hidden_layers = len(kept)
        self._find_sites()

    @property
    def last_layer(self) -> nn.Linear:
        """The final linear layer of the classification head, which was removed for a readout to replace."""
        return self._last_layer[0]

    @property
    def device(self) -> torch.device:
        return self.hf_model.device

    @property
    def word_embeddings(self) -> nn.Embedding:
        encoder = self.hf_model.get_encoder() if self.hf_model.config.is_encoder_decoder else self.hf_model
        return cast(nn.Embedding, encoder.get_input_embeddings())

    def norms(self) -> list[nn.Module]:
        modules = self.hf_model.base_model.modules()
        return [module for module in modules if type(module).__name__.endswith("Norm")]

    def tokenise(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def embed(self, ids: Tensor) -> Tensor:
        return self.word_embeddings(ids)

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.hf_model.base_model_prefix}.")

    def weights(self) -> dict[str, nn.Parameter]:
        return {self._name(path): parameter for path, parameter in self.hf_model.named_parameters()}

    def head_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that lie on top of the base model or that its checkpoint lacked, by name."""
        base = {id(parameter) for parameter in self.hf_model.base_model.parameters()}
        return {
            name: parameter
            for name, parameter in self.weights().items()
            if id(parameter) not in base or name in self.altered
        }

    def sites(self, kind: str) -> Mapping[Site, Projection]:
        return {site: projection for site, projection in self._sites.items() if site.kind == kind}

    def edit(self, site: Site, edit: Edit) -> None:
        self._editor.edits[site].append(edit)

    def watch_states(self, watch: Callable[[Tensor, Where], None]) -> None:
        """Call `watch` in every later pass with each stack's last hidden states, `[n, width]`."""
        hf_model = self.hf_model
        if hf_model.config.is_encoder_decoder:
            stacks = {"main": hf_model.get_encoder(), "decoder": hf_model.get_decoder()}
        else:
            stacks = {"main": hf_model.base_model.get_submodule(self.family.trunk)}

        def show(site: Site, _module: nn.Module, _args: Any, output: Any) -> None:
            self._editor.show(site, output.last_hidden_state, watch)

        for stack, module in stacks.items():
            module.register_forward_hook(partial(show, Site("states", 0, stack)))

    def watch_blocks(self, watch: Callable[[Tensor, Where], None]) -> None:
        """Call `watch` in every later pass with the first block's input and with each block's output.

        The states are `[n, width]`. `where.site.layer` is 0 for that input, and counts the blocks from 1.
        """

        def show(depth: int, states: Tensor | tuple[Tensor, ...]) -> None:
            self._editor.show(Site("depth", depth), states[0] if isinstance(states, tuple) else states, watch)

        blocks = self.family.blocks(self.hf_model)
        blocks[0].register_forward_pre_hook(
            lambda _, args, kwargs: show(0, args or kwargs["hidden_states"]), with_kwargs=True
        )
        for depth, block in enumerate(blocks, 1):
            block.register_forward_hook(lambda _block, _args, output, depth=depth: show(depth, output))

    def turn_off_dropout(self) -> None:
        self._uses_dropout = False
        self.hf_model.eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.hf_model.train(mode and self._uses_dropout)
        return self

    def all_blocks(self) -> list[nn.Module]:
        """Return the transformer blocks of every stack, found by their type."""
        return [block for block in self.hf_model.modules() if isinstance(block, GradientCheckpointingLayer)]

    def recompute_activations(self) -> None:
        if not (blocks := self.all_blocks()):
            raise UsageError(
                "unsupported",
                f"--recompute (gradient checkpointing) finds no blocks in a "
                f"{self.hf_model.config.model_type} model. Lower --micro-batch-size instead.",
            )
        self.recomputes = True
        self._editor.recomputed = blocks

    def cast_frozen_weights_to_bf16(self) -> None:
        """Store frozen linear layers in bf16, which saves half their memory and a cast in every pass."""
        unsaved = {id(weight) for name, weight in self.weights().items() if name not in self.altered}
        for projection in (layer for site, layer in self._sites.items() if site.kind != "scores"):
            for parameter in projection.module.parameters():
                if id(parameter) in unsaved and not parameter.requires_grad and not is_quantized(parameter):
                    widen(parameter, torch.bfloat16)
                    parameter.data = parameter.data.bfloat16()

    def _call(self, call: ModelCall, reduce: Reduce | None, **inputs: Any) -> Tensor:
        """Call the Hugging Face model once, and return the outputs that `top` names.

        `reduce` selects or pools the hidden states. Without it, the model's classification head pools them.
        """
        if self.hf_model.config.is_encoder_decoder and self.top != "seq2seq" and reduce:
            base = self.hf_model.get_encoder()
        else:
            base = self.hf_model.base_model
        with self._editor.during(call, self.device), tracking_examples(call.example_index):
            if reduce is None:
                with base.register_forward_hook(lambda *_: set_example_index(call.read_example_index)):
                    return self.hf_model(**inputs).logits
            if self.top == "depths":
                depths = base(**inputs, output_hidden_states=True).hidden_states
                return reduce(torch.cat(depths, -1).flatten(0, 1))
            if self.top in ("mean", "states") or self.reads_last:
                return reduce(base(**inputs).last_hidden_state.flatten(0, 1))

            def keep_read_states(_module: nn.Module, _args: Any, output: Any) -> None:
                output.last_hidden_state = reduce(output.last_hidden_state.flatten(0, 1))[:, None]
                set_example_index(call.read_example_index)

            decoding = self.top in ("causal", "seq2seq")
            trunk = self.hf_model.get_decoder() if decoding else base.get_submodule(self.family.trunk)
            with trunk.register_forward_hook(keep_read_states):
                return self.hf_model(**inputs).logits.squeeze(1)

    def _summary_tokens(self, tokens: Tokens) -> Indices:
        """Return the token that stands for each sequence: a decoder's last, or the first after any prompt."""
        return tokens.starts + (tokens.lengths - 1 if self.reads_last else tokens.num_virtual_tokens)

    def _take(self, cells: Indices) -> Reduce:
        """Return a function that selects the rows `cells` of the flattened hidden states."""
        index = on(self.device, cells)
        return lambda states: states.index_select(0, index)

    def _average(self, sequence_index: Indices, lengths: Indices) -> Reduce:
        """Return a function that mean-pools by sequence. `sequence_index` is -1 for a padding cell."""
        bins, counts = on(self.device, sequence_index + 1), on(self.device, lengths)[:, None]

        def mean(states: Tensor) -> Tensor:
            # A matmul with a membership matrix would spread one sequence's NaN to all the others.
            wide = upcast(states)
            return wide.new_zeros(1 + len(counts), wide.shape[1]).index_add(0, bins, wide)[1:] / counts

        return mean


def _detach_last_layer(hf_model: PreTrainedModel) -> nn.Linear:
    """Replace the last linear layer of the classification head with the identity, and return it."""
    base = set(hf_model.base_model.modules())
    path, layer = [
        (path, module)
        for path, module in hf_model.named_modules()
        if isinstance(module, nn.Linear)
        and module not in base
        and module.out_features == hf_model.config.num_labels
    ][-1]
    hf_model.set_submodule(path, nn.Identity())
    return layer
