"""A table of transformer families: where each keeps its linear layers, and whether it can be packed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from gluetune.backbones.feed_forward import LAYERS, FeedForward
from gluetune.core.forward import Site
from gluetune.core.projection import Projection

_ATTENTION = ("query", "key", "value", "attention_out")

#: By stack, the path of its list of blocks, and the path of each kind of site inside a block.
Stacks = Mapping[str, tuple[str, Mapping[str, str]]]


class FfnLayout(NamedTuple):
    """Where a family keeps the activation and dropout of its feed-forward network.

    Attributes:
        activation: The activation's attribute name in the module that holds `ffn_in`.
        dropout: The attribute path from that module to the dropout probability, if there is one.
        halves: Whether the first half of `ffn_in`'s outputs gates the second.
    """

    activation: str = "act"
    dropout: str | None = None
    halves: bool = False

    def build(self, parent: nn.Module, layers: Mapping[str, nn.Module]) -> FeedForward:
        """Return one module for the network whose linear `layers` belong to `parent`."""
        dropout = attrgetter(self.dropout)(parent) if self.dropout else 0.0
        return FeedForward(layers, getattr(parent, self.activation), dropout, halves=self.halves)


_BERT_FFN = FfnLayout("intermediate_act_fn")


@dataclass(frozen=True)
class Family:
    """What gluetune knows of one transformer architecture.

    Attributes:
        stacks: Where its linear layers are. If it is empty, methods such as LoRA cannot find them.
        packed: Whether its sequences may be packed. A model that ignored the custom attention function would
            silently mix them, so each family must opt in.
        positions_follow_padding: Whether position ids start at the padding token's id plus one, as in
            RoBERTa.
        trunk: The submodule of the base model that returns token states, where a pooler follows it.
        text_to_text: Whether it was pretrained to answer in words, which is then its default readout.
        looks_ahead: Whether a token sees those after it, although transformers lists the model as causal.
        normalises_embeddings: Whether a LayerNorm follows the embeddings, so that their scale is about 1.
        ffn_layout: Where its feed-forward activation and dropout are, or None if it has no `ffn` sites.
        fused_layout: The `shares` and `groups` of a `Projection` whose query, key and value are fused.
        listed: Whether it is in the table below. Any other is worked out by `discovery`.
        overrides: Configuration values that replace the checkpoint's.
        rigid_length: For a model that cannot mask padding, a function of its configuration that returns the
            one length to pad to, or 0 to never pad.
        always_attends: Whether every block has attention.
        has_depths: Whether each block gives one state of the hidden size for each token.
        skips_padding: Whether padding costs it so little that a batch should run as one block.
        untraceable: Why its forward pass cannot be traced into a graph, if it is known that it cannot.
        pooling: How its states become a text's embedding, unless a sentence encoder's files say.
    """

    stacks: Stacks = field(default_factory=dict)
    packed: bool = False
    positions_follow_padding: bool = False
    trunk: str = ""
    text_to_text: bool = False
    looks_ahead: bool = False
    normalises_embeddings: bool = True
    ffn_layout: FfnLayout | None = _BERT_FFN
    fused_layout: tuple[tuple[int, ...], int] = ((), 1)
    listed: bool = True
    overrides: Mapping[str, Any] = field(default_factory=dict)
    rigid_length: Callable[[Any], int] | None = None
    always_attends: bool = True
    has_depths: bool = True
    skips_padding: bool = False
    untraceable: str = ""
    pooling: str = "mean"

    @property
    def has_scores(self) -> bool:
        """Whether the attention scores of every block can be edited."""
        return bool(self.stacks) and self.packed and self.always_attends

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        """Return the transformer blocks of the main stack of `model`."""
        path, _ = self.stacks["main"]
        (found,) = (module for name, module in model.named_modules() if f".{name}".endswith(f".{path}"))
        assert isinstance(found, nn.ModuleList)
        return found

    def locate(self, model: nn.Module) -> dict[Site, Projection]:
        """Return the module at each site of `model`, found by matching module paths against `stacks`."""
        sites, ffn_parents = {}, {}
        patterns = [
            (stack, kinds.split("+"), re.compile(rf"(?:^|\.){block}\.(\d+)\.(?:{suffix})$"))
            for stack, (block, suffixes) in self.stacks.items()
            for kinds, suffix in suffixes.items()
        ]
        for (path, module), (stack, kinds, pattern) in product(model.named_modules(), patterns):
            if match := pattern.search(path):
                layer, parent = int(match[1]), model.get_submodule(path.rpartition(".")[0])
                layout = self.fused_layout if len(kinds) > 1 else ((), 1)
                for chunk, kind in enumerate(kinds):
                    sites[Site(kind, layer, stack)] = Projection(module, chunk, len(kinds), *layout)
                if "ffn_in" in kinds:
                    ffn_parents[Site("ffn", layer, stack)] = parent
                if "query" in kinds and self.has_scores:
                    sites[Site("scores", layer, stack)] = Projection(parent)
        if self.ffn_layout is None:
            return sites
        for ffn_site, parent in ffn_parents.items():
            inner = (ffn_site._replace(kind=kind) for kind in LAYERS)
            layers = {site.kind: sites[site].module for site in inner if site in sites}
            sites[ffn_site] = Projection(self.ffn_layout.build(parent, layers))
        return sites


def _attention(prefix: str, *names: str) -> dict[str, str]:
    return {kind: f"{prefix}.{name}" for kind, name in zip(_ATTENTION, names, strict=True)}


def _fused_attention(qkv: str, out: str) -> dict[str, str]:
    return {"query+key+value": f"attn.{qkv}", "attention_out": f"attn.{out}"}


def _stack(block: str, sites: Mapping[str, str], **ffn: str) -> Stacks:
    return {"main": (block, {**sites, **ffn})}


def _bert_shaped(*attention: str) -> Stacks:
    sites = _attention("attention", *attention)
    return _stack("encoder.layer", sites, ffn_in="intermediate.dense", ffn_out="output.dense")


def _t5_block(ffn_layer: int) -> dict[str, str]:
    ffn = f"layer.{ffn_layer}.DenseReluDense"
    ffn_sites = {"ffn_in": f"{ffn}.wi(_1)?", "ffn_gate": f"{ffn}.wi_0", "ffn_out": f"{ffn}.wo"}
    return _attention("layer.0.SelfAttention", *"qkvo") | ffn_sites


def _tower(name: str) -> tuple[str, Mapping[str, str]]:
    ffn_sites = {"ffn_in": f"{name}.ffn.up", "ffn_out": f"{name}.ffn.down"}
    return "levels", _attention(f"{name}.attention", "query", "key", "value", "out") | ffn_sites


def _nystrom_length(config: Any) -> int:
    """Return the length that Nyströmformer must be padded to, or 0 if it must not be padded.

    Its convolution takes no mask. With fewer landmarks than tokens, they are means of fixed segments.
    """
    return 0 if config.num_landmarks == config.segment_means_seq_len else config.segment_means_seq_len


_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_BERT = Family(_bert_shaped("self.query", "self.key", "self.value", "output.dense"), True, trunk="encoder")
_ROBERTA = replace(_BERT, positions_follow_padding=True)
_LLAMA = Family(
    _stack(
        "layers",
        _attention("self_attn", *_PROJECTIONS, "o_proj"),
        ffn_in="mlp.up_proj",
        ffn_gate="mlp.gate_proj",
        ffn_out="mlp.down_proj",
    ),
    packed=True,
    normalises_embeddings=False,
    ffn_layout=FfnLayout("act_fn"),
)
_T5 = Family(
    {
        "main": ("encoder.block", _t5_block(1)),
        "decoder": ("decoder.block", _t5_block(2)),
        "cross": ("decoder.block", _attention("layer.1.EncDecAttention", *"qkvo")),
    },
    text_to_text=True,
    normalises_embeddings=False,
    ffn_layout=FfnLayout(dropout="dropout.p"),
)
_BART_BLOCK = _attention("self_attn", *_PROJECTIONS, "out_proj") | {"ffn_in": "fc1", "ffn_out": "fc2"}

_FAMILIES = {
    "bert": _BERT,
    "ernie": _BERT,
    "electra": replace(_BERT, trunk=""),
    # ALBERT shares one block among all its layers, so it has no sites that belong to a layer.
    "albert": Family(packed=True, trunk="encoder"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        _stack(
            "transformer.layer",
            _attention("attention", "q_lin", "k_lin", "v_lin", "out_lin"),
            ffn_in="ffn.lin1",
            ffn_out="ffn.lin2",
        ),
        packed=True,
        ffn_layout=FfnLayout("activation"),
    ),
    "modernbert": Family(
        _stack("layers", _fused_attention("Wqkv", "Wo"), ffn_in="mlp.Wi", ffn_out="mlp.Wo"),
        packed=True,
        ffn_layout=FfnLayout(dropout="drop.p", halves=True),
    ),
    "gpt2": Family(
        _stack("h", _fused_attention("c_attn", "c_proj"), ffn_in="mlp.c_fc", ffn_out="mlp.c_proj"),
        packed=True,
        normalises_embeddings=False,
        ffn_layout=FfnLayout(),
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "gemma": _LLAMA,
    "gemma3_text": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "deberta-v2": Family(_bert_shaped("self.query_proj", "self.key_proj", "self.value_proj", "output.dense")),
    "mpnet": Family(_bert_shaped("attn.q", "attn.k", "attn.v", "attn.o"), positions_follow_padding=True),
    # BigBird switches to full attention for good at the first batch of up to 704 tokens, so it starts there.
    "big_bird": replace(_BERT, packed=False, overrides={"attention_type": "original_full"}),
    # FNet's Fourier transform takes no mask, and it was pretrained at one length.
    "fnet": Family(rigid_length=attrgetter("max_position_embeddings"), trunk="encoder"),
    "nystromformer": Family(rigid_length=_nystrom_length),
    "squeezebert": Family(trunk="encoder"),
    # These two reorder or pad the tokens inside the model, where an edit could not tell which is which.
    "longformer": Family(),
    "xlnet": Family(looks_ahead=True),
    "t5": _T5,
    "mt5": _T5,
    "bart": Family(
        {
            "main": ("encoder.layers", _BART_BLOCK),
            "decoder": ("decoder.layers", _BART_BLOCK),
            "cross": ("decoder.layers", _attention("encoder_attn", *_PROJECTIONS, "out_proj")),
        },
        ffn_layout=FfnLayout("activation_fn", "activation_dropout"),
    ),
    "roberta-prelayernorm": _ROBERTA,
    # The rest are defined in `networks`.
    "gluetune-par": replace(_BERT, always_attends=False),
    # ERNIE's entities attend within a padded row, and share the tokens' feed-forward layers.
    "gluetune-ernie": replace(
        _BERT, packed=False, ffn_layout=None, untraceable="it looks names up in Python"
    ),
    "gluetune-gmlp": Family(
        _stack("layers", {}, ffn_in="up", ffn_out="down"), normalises_embeddings=False, ffn_layout=None
    ),
    "gluetune-two-towers": Family(
        {"main": _tower("forwards"), "backward": _tower("backwards")}, ffn_layout=None, has_depths=False
    ),
    # Charformer's blocks see pairs of bytes, where an edit could not tell which token is which.
    "gluetune-charformer": Family(text_to_text=True, has_depths=False),
    "gluetune-charformer-encoder": Family(has_depths=False),
    "gluetune-mlstm": Family(
        has_depths=False, skips_padding=True, untraceable="it loops over a text's bytes", pooling="last"
    ),
}


def family_of(model_type: str) -> Family:
    """Return the family of a `config.model_type`. One that is not listed has no sites."""
    return _FAMILIES.get(model_type, Family(listed=False))
