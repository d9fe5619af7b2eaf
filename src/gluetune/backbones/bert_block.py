"""A native forward pass for the blocks of BERT and its relatives, on flat `[tokens, width]` states.

It runs the Hugging Face block's layers, so their weights and edits work as before. It saves the wrappers
around those layers, and the reshaping that each layer does for a batch axis. On a GPU, such overhead is most
of a step on short rows. It is used only while the blocks are `AsBuilt`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as StackOutput

from gluetune.backbones.attention import AttentionLayer, Packing, ScoreEditOf
from gluetune.backbones.dropout import dropout
from gluetune.backbones.small_batches import BlockMasks, PassMasks

# On a CPU, copying wider weights side by side costs more than two further matmul calls do.
_WIDEST_FUSED_ON_CPU = 128
_MOST_ENTRIES_WITHOUT_ONEDNN = 2**16


class BertBlock(NamedTuple):
    """The modules of one block, in the order in which they run."""

    attention: Any
    projections: tuple[nn.Module, nn.Module, nn.Module]
    attention_out: nn.Module
    attention_dropout: nn.Dropout | None
    attention_norm: nn.Module
    ffn_in: nn.Module
    activation: Callable[[Tensor], Tensor]
    ffn_out: nn.Module
    ffn_dropout: nn.Dropout
    ffn_norm: nn.Module


def _of_bert(block: Any) -> BertBlock:
    attention, mixing, output = block.attention.self, block.attention.output, block.output
    return BertBlock(
        attention=attention,
        projections=(attention.query, attention.key, attention.value),
        attention_out=mixing.dense,
        attention_dropout=mixing.dropout,
        attention_norm=mixing.LayerNorm,
        ffn_in=block.intermediate.dense,
        activation=block.intermediate.intermediate_act_fn,
        ffn_out=output.dense,
        ffn_dropout=output.dropout,
        ffn_norm=output.LayerNorm,
    )


def _of_distilbert(block: Any) -> BertBlock:
    attention, ffn = block.attention, block.ffn
    return BertBlock(
        attention=attention,
        projections=(attention.q_lin, attention.k_lin, attention.v_lin),
        attention_out=attention.out_lin,
        attention_dropout=None,
        attention_norm=block.sa_layer_norm,
        ffn_in=ffn.lin1,
        activation=ffn.activation,
        ffn_out=ffn.lin2,
        ffn_dropout=ffn.dropout,
        ffn_norm=block.output_layer_norm,
    )


#: By `config.model_type`, the function that finds the modules of a Hugging Face block.
BERT_SHAPED: dict[str, Callable[[Any], BertBlock]] = {
    **dict.fromkeys(["bert", "camembert", "electra", "ernie", "roberta", "xlm-roberta"], _of_bert),
    "distilbert": _of_distilbert,
}


def run_bert_block(block: BertBlock, states: Tensor, *_: Any, **context: Any) -> Tensor:
    """Run `block` on packed `states`, `[1, T, width]`, in place of the Hugging Face block's `forward`."""
    return _run(block, states.squeeze(0), **context).unsqueeze(0)


def run_bert_stack(
    blocks: Sequence[BertBlock], hidden_states: Tensor, *_: Any, **context: Any
) -> StackOutput:
    """Run all the `blocks` in place of the `forward` of the module that loops over them."""
    x: Any = hidden_states.squeeze(0)
    for block in blocks:
        x = _run(block, x, **context)
    return StackOutput(last_hidden_state=x.unsqueeze(0))


def _run(
    block: BertBlock,
    x: Tensor,
    *,
    packing: Packing,
    score_edit: ScoreEditOf,
    masks: PassMasks | None,
    **_: Any,
) -> Tensor:
    attention = block.attention
    drawn = masks.of(block, x) if masks else BlockMasks()
    probability = attention.dropout.p if attention.training else 0.0
    edit = score_edit(attention)
    layer = AttentionLayer(attention, attention.scaling, probability, None, edit, drawn.attention)
    update = _linear(block.attention_out, packing.attend_flat(layer, _project(block.projections, x)))
    x = _normalise(block.attention_norm, x + _drop(block.attention_dropout, drawn.after_attention, update))
    update = _linear(block.ffn_out, _activate(block.activation, _linear(block.ffn_in, x)))
    return _normalise(block.ffn_norm, x + _drop(block.ffn_dropout, drawn.after_ffn, update))


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether `module` has no edit or kernel, so that its operator can be called directly."""
    return type(module) is kind and "forward" not in module.__dict__


def _linear(layer: Any, x: Tensor) -> Tensor:
    if _is_plain(layer, nn.Linear):
        return nn.functional.linear(x, layer._parameters["weight"], layer._parameters["bias"])
    return layer.forward(x)


def _project(layers: tuple[Any, ...], x: Tensor) -> list[Tensor]:
    """Return the queries, keys and values, from one matmul where that is faster."""
    pays = not x.is_cpu or x.shape[1] <= _WIDEST_FUSED_ON_CPU
    if pays and all(_is_plain(layer, nn.Linear) for layer in layers):
        weights, biases = ([layer._parameters[name] for layer in layers] for name in ("weight", "bias"))
        # DP-SGD's tracing must see each weight meet its input, and joining would widen a compact weight.
        if not torch.overrides.has_torch_function(weights) and all(bias is not None for bias in biases):
            return [nn.functional.linear(x, torch.cat(weights), torch.cat(biases))]
    return [_linear(layer, x) for layer in layers]


def _activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run the activation. On a CPU, a small input is transposed, which keeps it away from oneDNN.

    oneDNN generates a GELU kernel for each new shape, and a packed batch has a new one at nearly every step.
    """
    is_small = x.is_cpu and not torch.compiler.is_compiling() and x.numel() <= _MOST_ENTRIES_WITHOUT_ONEDNN
    return activation(x.T).T if is_small and torch.is_grad_enabled() else activation(x)


def _drop(module: nn.Dropout | None, mask: Tensor | None, x: Tensor) -> Tensor:
    if mask is not None:
        return x * mask
    return dropout(x, module.p) if module is not None and module.training else x


def _normalise(norm: Any, x: Tensor) -> Tensor:
    """Run a LayerNorm. With bf16 weights it stays in bf16, where CUDA's autocast would cast to fp32."""
    weight, bias = norm._parameters["weight"], norm._parameters["bias"]
    if weight.dtype != torch.bfloat16:
        return nn.functional.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)
    with torch.autocast(x.device.type, enabled=False):
        return nn.functional.layer_norm(x.bfloat16(), norm.normalized_shape, weight, bias, norm.eps)
