"""Where each family of transformers keeps its linear layers, and whether its rows can be packed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from gluetune.backbones.feed_forward import LAYERS, FeedForward
from gluetune.core.forward import Site
from gluetune.core.interfaces import Projection

_ATTENTION = ("query", "key", "value", "attention_out")
_FUSED = "query+key+value"


class Hidden(NamedTuple):
    """What happens between a feed-forward network's layers. Paths start at the module that holds `ffn_in`."""

    activation: str = "act"
    #: The path of a probability.
    dropout: str | None = None
    #: The first half of `ffn_in`'s outputs gates the second.
    halves: bool = False

    def join(self, holder: nn.Module, layers: Mapping[str, nn.Module]) -> FeedForward:
        dropout = attrgetter(self.dropout)(holder) if self.dropout else 0.0
        return FeedForward(layers, getattr(holder, self.activation), dropout, halves=self.halves)


_BERT_HIDDEN = Hidden("intermediate_act_fn")


@dataclass(frozen=True)
class Family:
    #: By stack: the pattern of a block's path, and each site's path inside the block.
    stacks: Mapping[str, tuple[str, Mapping[str, str]]] = field(default_factory=dict)
    #: An allow-list, because a model that ignores our attention function would silently mix rows.
    packed: bool = False
    #: RoBERTa counts positions from the padding token's id plus one.
    positions_follow_padding: bool = False
    #: The part of the base model that yields token states, where a pooler follows it.
    trunk: str = ""
    #: The model was pretrained to answer in words, so it is read that way unless told otherwise.
    text_to_text: bool = False
    #: A LayerNorm follows the embeddings, so the states that enter the first block have a size near 1.
    normalises_embeddings: bool = True
    hidden: Hidden = _BERT_HIDDEN

    #: Settings that replace the checkpoint's.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: For a model that padding would reach, given its configuration: the one length to pad to, or 0 for none.
    rigid_length: Callable[[Any], int] | None = None

    def blocks(self, model: nn.Module) -> nn.ModuleList:
        """Those of the main stack."""
        path, _ = self.stacks["main"]
        (found,) = (own for name, own in model.named_modules() if f".{name}".endswith(f".{path}"))
        assert isinstance(found, nn.ModuleList)
        return found

    def locate(self, model: nn.Module) -> dict[Site, Projection]:
        sites, holders = {}, {}
        for path, module in model.named_modules():
            for stack, (block, inside) in self.stacks.items():
                for kinds, suffix in inside.items():
                    if match := re.search(rf"(?:^|\.){block}\.(\d+)\.(?:{suffix})$", path):
                        fused = kinds.split("+")
                        for share, kind in enumerate(fused):
                            sites[Site(kind, int(match[1]), stack)] = Projection(module, share, len(fused))
                        holder = model.get_submodule(path.rpartition(".")[0])
                        if kinds == "ffn_in":
                            holders[Site("ffn", int(match[1]), stack)] = holder
                        if "query" in fused and self.packed:
                            sites[Site("scores", int(match[1]), stack)] = Projection(holder)
        for whole, holder in holders.items():
            inner = (whole._replace(kind=kind) for kind in LAYERS)
            layers = {site.kind: sites[site].module for site in inner if site in sites}
            sites[whole] = Projection(self.hidden.join(holder, layers))
        return sites


def _attention(prefix: str, *names: str) -> dict[str, str]:
    return {kind: f"{prefix}.{name}" for kind, name in zip(_ATTENTION, names, strict=True)}


def _stack(block: str, sites: Mapping[str, str], **ffn: str) -> dict[str, tuple[str, Mapping[str, str]]]:
    return {"main": (block, {**sites, **ffn})}


def _bert_shaped(*attention: str) -> dict[str, tuple[str, Mapping[str, str]]]:
    sites = _attention("attention", *attention)
    return _stack("encoder.layer", sites, ffn_in="intermediate.dense", ffn_out="output.dense")


def _t5_block(ffn_layer: int) -> dict[str, str]:
    ffn = f"layer.{ffn_layer}.DenseReluDense"
    ffn_sites = {"ffn_in": f"{ffn}.wi(_1)?", "ffn_gate": f"{ffn}.wi_0", "ffn_out": f"{ffn}.wo"}
    return _attention("layer.0.SelfAttention", *"qkvo") | ffn_sites


def _nystrom_length(config: Any) -> int:
    """Its convolution takes no mask. With fewer landmarks than tokens, they are means of fixed segments."""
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
    hidden=Hidden("act_fn"),
)
_T5 = Family(
    {
        "main": ("encoder.block", _t5_block(1)),
        "decoder": ("decoder.block", _t5_block(2)),
        "cross": ("decoder.block", _attention("layer.1.EncDecAttention", *"qkvo")),
    },
    text_to_text=True,
    normalises_embeddings=False,
    hidden=Hidden(dropout="dropout.p"),
)
_BART_BLOCK = _attention("self_attn", *_PROJECTIONS, "out_proj") | {"ffn_in": "fc1", "ffn_out": "fc2"}

_FAMILIES = {
    "bert": _BERT,
    "ernie": _BERT,
    "electra": replace(_BERT, trunk=""),
    # Its blocks are one block, used again and again, so no site belongs to a layer.
    "albert": Family(packed=True, trunk="encoder"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Family(
        _stack(
            "transformer.layer",
            _attention("attention", "q_lin", "k_lin", "v_lin", "out_lin"),
            ffn_in="ffn.lin1",
            ffn_out="ffn.lin2",
        ),
        packed=True,
        hidden=Hidden("activation"),
    ),
    "modernbert": Family(
        _stack(
            "layers", {_FUSED: "attn.Wqkv", "attention_out": "attn.Wo"}, ffn_in="mlp.Wi", ffn_out="mlp.Wo"
        ),
        packed=True,
        hidden=Hidden(dropout="drop.p", halves=True),
    ),
    "gpt2": Family(
        _stack(
            "h",
            {_FUSED: "attn.c_attn", "attention_out": "attn.c_proj"},
            ffn_in="mlp.c_fc",
            ffn_out="mlp.c_proj",
        ),
        packed=True,
        normalises_embeddings=False,
        hidden=Hidden(),
    ),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "deberta-v2": Family(_bert_shaped("self.query_proj", "self.key_proj", "self.value_proj", "output.dense")),
    "mpnet": Family(_bert_shaped("attn.q", "attn.k", "attn.v", "attn.o"), positions_follow_padding=True),
    # Up to 704 tokens its sparse attention is the full one, to which a short batch would switch it for good.
    "big_bird": replace(_BERT, packed=False, overrides={"attention_type": "original_full"}),
    # Its Fourier transform takes no mask, and was pretrained at one length.
    "fnet": Family(rigid_length=attrgetter("max_position_embeddings"), trunk="encoder"),
    "nystromformer": Family(rigid_length=_nystrom_length),
    "squeezebert": Family(trunk="encoder"),
    "t5": _T5,
    "mt5": _T5,
    "bart": Family(
        {
            "main": ("encoder.layers", _BART_BLOCK),
            "decoder": ("decoder.layers", _BART_BLOCK),
            "cross": ("decoder.layers", _attention("encoder_attn", *_PROJECTIONS, "out_proj")),
        },
        hidden=Hidden("activation_fn", "activation_dropout"),
    ),
}


def family_of(model_type: str) -> Family:
    """A family that the table lacks has no sites, and still fine-tunes fully, padded."""
    return _FAMILIES.get(model_type, Family())
