"""Work out where a model of an unlisted family keeps its linear layers.

The blocks and their feed-forward layers are found by their shapes. Query, key and value have like shapes, so
they go by their names. One small forward pass then confirms that edits can reach what was found.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gluetune.backbones.families import Family, FfnLayout, family_of
from gluetune.backbones.feed_forward import LAYERS
from gluetune.core.forward import Site
from gluetune.core.projection import Projection

FUSED = "query+key+value"
_ATTENTION_NAMES = {
    "query": r"w?q(uery)?(_proj|_lin)?",
    "key": r"w?k(ey)?(_proj|_lin)?",
    "value": r"w?v(alue)?(_proj|_lin)?",
    FUSED: r"w?qkv(_proj)?|query_key_value|c_attn|in_proj",
}
_GATE_NAME = r".*gate.*|w1"
_TRIAL_SHAPE = (2, 5)
_PADDING_TRIAL = 12

#: The input and the output of each linear layer that ran.
_Trace = Mapping[nn.Module, tuple[Tensor, Tensor]]


def find_family(hf_model: PreTrainedModel) -> Family:
    """Return the family of a loaded model: from the table, or else by inspecting the model and running it."""
    family = inspect_family(hf_model)
    if family.listed:
        return family
    family = _confirmed(family, hf_model) if family.stacks else family
    return replace(family, rigid_length=lambda _: 0) if _reads_padding(hf_model) else family


@torch.no_grad()
def _reads_padding(hf_model: PreTrainedModel) -> bool:
    """Return whether padding changes an encoder's outputs despite the mask, as a convolution lets it."""
    config = hf_model.config
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        return False
    ids = 10 + torch.arange(_PADDING_TRIAL, device=hf_model.device)[None]
    mask, sides = torch.ones_like(ids), (0, _PADDING_TRIAL)
    padded = nn.functional.pad(ids, sides, value=getattr(config, "pad_token_id", None) or 0)
    alone = hf_model.base_model(input_ids=ids, attention_mask=mask)[0]
    beside = hf_model.base_model(input_ids=padded, attention_mask=nn.functional.pad(mask, sides))[0]
    return not torch.allclose(alone, beside[:, : alone.shape[1]], rtol=1e-3, atol=1e-3)


def inspect_family(hf_model: PreTrainedModel) -> Family:
    """Return the family that a model's structure suggests. It needs no weights."""
    family, base = family_of(hf_model.config.model_type), hf_model.base_model
    if family.listed or hf_model.config.is_encoder_decoder:
        return family
    config = hf_model.config.get_text_config()
    path = _path_of_blocks(base, getattr(config, "num_hidden_layers", 0))
    if path is None:
        return family
    layout, paths = _fused_layout(config), defaultdict(set)
    for block in base.get_submodule(path).children():
        for kind, layer_path in _layers_of(block, config.hidden_size).items():
            if kind != FUSED or layout:
                paths[kind].add(re.escape(layer_path))
    if "ffn_out" not in paths and "attention_out" not in paths:
        return family
    norms = (name for name, module in base.named_modules() if type(module).__name__.endswith("Norm"))
    has_pooler = getattr(base, "pooler", None) is not None and hasattr(base, "encoder")
    return Family(
        {"main": (path, {kind: "|".join(sorted(names)) for kind, names in paths.items()})},
        trunk="encoder" if has_pooler else "",
        normalises_embeddings=any("emb" in name for name in norms),
        ffn_layout=None,
        fused_layout=layout or ((), 1),
        listed=False,
    )


def _path_of_blocks(base: nn.Module, depth: int) -> str | None:
    """Return the path of the one list that holds a block for each layer. A vision tower's does not count."""
    paths = [
        path
        for path, module in base.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(set(module)) == len(module) == depth > 0
        and all(len(_linear_layers(block)) > 1 for block in module)
        and not re.search(r"\.\d+\.|vis(ion|ual)|audio", path)
    ]
    return paths[0] if len(paths) == 1 else None


def _linear_layers(block: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the outputs and inputs of a block's linear layers by path, apart from those of its experts."""
    return {
        path: Projection(module).shape
        for path, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "expert" not in path
    }


def _layers_of(block: nn.Module, width: int) -> dict[str, str]:
    """Return the path of each kind of site in one block, whose hidden states are `width` wide."""
    layers = _linear_layers(block)
    attention = {path: shape for path, shape in layers.items() if re.search("att(n|ention)", _root(path))}
    found = {}
    for kind, pattern in _ATTENTION_NAMES.items():
        if path := next((path for path in attention if re.fullmatch(pattern, _name(path))), None):
            found[kind] = path
    own = [path for path in attention if _root(path) == _root(next(iter(attention)))]
    if outputs := [path for path in own if layers[path][0] == width and path not in found.values()]:
        found["attention_out"] = outputs[-1]
    return found | _feed_forward({path: layers[path] for path in layers if path not in attention}, width)


def _feed_forward(layers: Mapping[str, tuple[int, int]], width: int) -> dict[str, str]:
    """Find the last layer that returns to the hidden size, and the one or two that make its input."""
    last = next((path for path in reversed([*layers]) if layers[path][0] == width != layers[path][1]), None)
    if last is None:
        return {}
    inner = layers[last][1]
    first = [path for path, shape in layers.items() if shape in ((inner, width), (2 * inner, width))]
    first = [path for path in first if _root(path) == _root(last)] or first
    gates = [path for path in first if len(first) == 2 and re.fullmatch(_GATE_NAME, _name(path))]
    others = [path for path in first if path not in gates]
    if len(others) != 1:
        return {}
    return {"ffn_in": others[0], "ffn_out": last} | ({"ffn_gate": gates[0]} if gates else {})


def _root(path: str) -> str:
    return path.partition(".")[0].lower()


def _name(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _fused_layout(config: Any) -> tuple[tuple[int, ...], int] | None:
    """Return the shares and groups of a fused query, key and value, where they are known.

    The layer's shape does not show them, and a guess would give `query` some of the keys.
    """
    heads = getattr(config, "num_attention_heads", 1)
    match config.model_type:
        case "phi3":
            return (heads, config.num_key_value_heads, config.num_key_value_heads), 1
        case "mpt" | "openai-gpt":
            return (), 1
        case "falcon" if config.new_decoder_architecture:
            return (heads // config.num_kv_heads, 1, 1), config.num_kv_heads
        case "falcon" | "gpt_bigcode" if config.multi_query:
            return (heads, 1, 1), 1
        case "bloom" | "deberta" | "falcon" | "gpt_bigcode" | "gpt_neox" | "persimmon":
            return (), heads
    return None


@torch.no_grad()
def _confirmed(family: Family, hf_model: PreTrainedModel) -> Family:
    """Keep the kinds of site whose layers get one row for each token, in order, and find the activation."""
    sites = family.locate(hf_model)
    trace = _trace(hf_model, {projection.module for projection in sites.values()})
    rows, length = _TRIAL_SHAPE

    def reachable(site: Site, layer: nn.Module) -> bool:
        shapes = [(rows, length), *[(rows * length,)] * (site.kind in LAYERS)]
        return layer in trace and trace[layer][0].shape[:-1] in shapes

    lost = {site.kind for site, projection in sites.items() if not reachable(site, projection.module)}
    path, layers = family.stacks["main"]
    kept = {kinds: suffix for kinds, suffix in layers.items() if lost.isdisjoint(kinds.split("+"))}
    if not kept:
        return Family(listed=False)
    family = replace(family, stacks={"main": (path, kept)})
    if not lost.isdisjoint(LAYERS):
        return family
    return replace(family, ffn_layout=_ffn_layout(family, hf_model, trace))


def _trace(hf_model: PreTrainedModel, layers: set[nn.Module]) -> _Trace:
    trace: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        trace.setdefault(layer, (inputs[0].clone(), output.clone()))

    # The first few ids of a vocabulary are often special, and a model may drop its padding token.
    ids = 10 + torch.arange(_TRIAL_SHAPE[0] * _TRIAL_SHAPE[1]).view(_TRIAL_SHAPE)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        hf_model.base_model(input_ids=ids.to(hf_model.device))
    return trace


def _ffn_layout(family: Family, hf_model: PreTrainedModel, trace: _Trace) -> FfnLayout | None:
    """Return the layout with which `FeedForward` gives what every block's network gave, if there is one."""
    sites = family.locate(hf_model)
    first = [(site, projection) for site, projection in sites.items() if site.kind == "ffn_in"]
    if not first:
        return None
    site, projection = first[0]
    halves = projection.shape[0] != sites[site._replace(kind="ffn_out")].shape[1]
    (parent,) = (module for module in hf_model.modules() if projection.module in module.children())
    for name, child in parent.named_children():
        if not list(child.parameters()):
            layout = FfnLayout(name, halves=halves)
            if _reproduces(replace(family, ffn_layout=layout), hf_model, trace):
                return layout
    return None


def _reproduces(family: Family, hf_model: PreTrainedModel, trace: _Trace) -> bool:
    try:
        networks = [found.module for site, found in family.locate(hf_model).items() if site.kind == "ffn"]
        return all(
            torch.allclose(
                network(trace[network.layers["ffn_in"]][0]), trace[network.layers["ffn_out"]][1], 1e-4, 1e-6
            )
            for network in networks
        )
    except (AttributeError, RuntimeError, TypeError):  # The module was no activation, or the blocks differ.
        return False
