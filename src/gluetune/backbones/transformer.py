"""What the packed and the padded backbones share: a stock model, its sites, and where it is read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from gluetune.backbones.dropout import use_cheap_dropout
from gluetune.backbones.families import family_of
from gluetune.backbones.hooks import Editor, Frame
from gluetune.core.batch import Indices, on
from gluetune.core.forward import (
    EMBEDDINGS,
    Edit,
    Layer,
    Site,
    Where,
    set_example_index,
    tracking_examples,
    widened,
)
from gluetune.core.interfaces import Backbone, Projection
from gluetune.errors import UsageError

#: What the model puts out. `classifier`: the features under its stock head's last layer, per line.
#: `mean`: the mean of a line's states. Per position read, `states` are the last ones, `depths` those of
#: every depth side by side, and the rest a language model's logits.
Top = Literal["classifier", "mean", "states", "depths", "masked", "causal", "seq2seq"]

#: Reduces a call's states, as `[cells, width]`, to the rows that go on to the model's head.
Reduce = Layer


class Transformer(Backbone):
    """The stock head runs as it is, but on the states that are read and no others."""

    #: Whether the head is known to read each line's first token alone.
    reads_first = False

    def __init__(
        self, hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, top: Top, missing: set[str]
    ) -> None:
        """`missing` names the weights that the checkpoint lacked."""
        super().__init__()
        self.hf_model = hf_model.requires_grad_(False)
        self.tokenizer = tokenizer
        self.top = top
        self.family = family_of(hf_model.config.model_type)
        # A decoder's stock head finds a line's end by token id, which text can imitate. So it is bypassed.
        self.reads_last = top == "classifier" and hasattr(hf_model, "score")
        self._last_layer = [_detach_last_layer(hf_model)] if top == "classifier" else []
        self.altered = {self._name(path) for path in missing} & self.weights().keys()
        self._drops = True
        self._find_sites()
        use_cheap_dropout(hf_model)

    def _find_sites(self) -> None:
        self._sites = self.family.locate(self.hf_model)
        editable = dict(self._sites)
        if editable:
            editable[EMBEDDINGS] = Projection(self.word_embeddings)
        self._editor = Editor(editable, self.family.blocks(self.hf_model)[0] if editable else None)

    @property
    def depth(self) -> int:
        return self.hf_model.config.num_hidden_layers

    def keep_blocks(self, kept: Sequence[int]) -> None:
        """Drop the other blocks. It must come before any edit."""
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
        """The layer that was taken off the stock classification head."""
        return self._last_layer[0]

    @property
    def device(self) -> torch.device:
        return self.hf_model.device

    @property
    def word_embeddings(self) -> nn.Embedding:
        encoder = self.hf_model.get_encoder() if self.hf_model.config.is_encoder_decoder else self.hf_model
        return cast(nn.Embedding, encoder.get_input_embeddings())

    def norms(self) -> list[nn.Module]:
        return [
            module for module in self.hf_model.base_model.modules() if type(module).__name__.endswith("Norm")
        ]

    def tokenise(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def embed(self, ids: Tensor) -> Tensor:
        return self.word_embeddings(ids)

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.hf_model.base_model_prefix}.")

    def weights(self) -> dict[str, nn.Parameter]:
        return {self._name(path): parameter for path, parameter in self.hf_model.named_parameters()}

    def head_weights(self) -> dict[str, nn.Parameter]:
        """The weights that lie on top of the base model, or that its checkpoint lacked."""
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
        """In every pass from now on, show `watch` the last layer's states of each stack."""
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
        """Likewise for what goes into the first block, at depth 0, and what comes out of each."""

        def show(depth: int, states: Tensor | tuple[Tensor, ...]) -> None:
            self._editor.show(Site("depth", depth), states[0] if isinstance(states, tuple) else states, watch)

        blocks = self.family.blocks(self.hf_model)
        blocks[0].register_forward_pre_hook(
            lambda _, given, named: show(0, given or named["hidden_states"]), with_kwargs=True
        )
        for depth, block in enumerate(blocks, 1):
            block.register_forward_hook(lambda _block, _given, output, depth=depth: show(depth, output))

    def turn_off_dropout(self) -> None:
        self._drops = False
        self.hf_model.eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.hf_model.train(mode and self._drops)
        return self

    def recompute_activations(self) -> None:
        blocks = [
            module for module in self.hf_model.modules() if isinstance(module, GradientCheckpointingLayer)
        ]
        if not blocks:
            raise UsageError(
                "unsupported",
                f"--recompute finds no blocks in a {self.hf_model.config.model_type} model. "
                "Lower --micro-batch-size instead.",
            )
        self.recomputes = True
        for block in blocks:
            self._editor.recompute(block)

    def narrow_frozen_weights(self) -> None:
        """Store frozen linear layers in bf16, which saves half their memory and a cast in every pass."""
        unsaved = {id(weight) for name, weight in self.weights().items() if name not in self.altered}
        for projection in (own for site, own in self._sites.items() if site.kind != "scores"):
            for parameter in projection.module.parameters():
                if id(parameter) in unsaved and not parameter.requires_grad:
                    parameter.data = parameter.data.bfloat16()

    def _call(self, frame: Frame, reduce: Reduce | None, **inputs: Any) -> Tensor:
        """Run the stock model once. Without `reduce`, its own classification head does the pooling."""
        if self.hf_model.config.is_encoder_decoder and self.top != "seq2seq" and reduce:
            base = self.hf_model.get_encoder()
        else:
            base = self.hf_model.base_model
        with self._editor.during(frame), tracking_examples(frame.example_index):
            if reduce is None:
                with base.register_forward_hook(lambda *_: set_example_index(frame.read_owners)):
                    return self.hf_model(**inputs).logits
            if self.top == "depths":
                depths = base(**inputs, output_hidden_states=True).hidden_states
                return reduce(torch.cat(depths, -1).flatten(0, 1))
            if self.top in ("mean", "states") or self.reads_last:
                return reduce(base(**inputs).last_hidden_state.flatten(0, 1))

            def as_lines_of_one_token(_module: nn.Module, _args: Any, output: Any) -> None:
                output.last_hidden_state = reduce(output.last_hidden_state.flatten(0, 1))[:, None]
                set_example_index(frame.read_owners)

            decoding = self.top in ("causal", "seq2seq")
            trunk = self.hf_model.get_decoder() if decoding else base.get_submodule(self.family.trunk)
            with trunk.register_forward_hook(as_lines_of_one_token):
                return self.hf_model(**inputs).logits.squeeze(1)

    def _take(self, cells: Indices) -> Reduce:
        index = on(self.device, cells)
        return lambda states: states.index_select(0, index)

    def _average(self, line: Indices, lengths: Indices) -> Reduce:
        """The mean of each line's cells, where `line` gives each cell's line, or -1 in padding."""
        slot, counts = on(self.device, line + 1), on(self.device, lengths)[:, None]

        def mean(states: Tensor) -> Tensor:
            """By sums, since a product with a matrix of members would pass one line's NaN to all."""
            wide = widened(states)
            return wide.new_zeros(1 + len(counts), wide.shape[1]).index_add(0, slot, wide)[1:] / counts

        return mean


def _detach_last_layer(hf_model: PreTrainedModel) -> nn.Linear:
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
