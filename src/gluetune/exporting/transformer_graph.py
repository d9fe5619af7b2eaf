"""A transformer as an ONNX graph, from tokens to the features that its last layer reads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from onnx import ModelProto
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from gluetune.backbones.transformer import Transformer
from gluetune.core.forward import Site
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.exporting.tracing import traced
from gluetune.readouts.head import Head


class _Features(nn.Module):
    """Maps padded token ids to what the run's last layer reads. A decoder's are padded on the right."""

    def __init__(self, backbone: Transformer, head: Head, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.hf_model = backbone.hf_model
        self.hf_model.set_attn_implementation("eager")
        self.pooling, self.dense = "last" if backbone.reads_last else head.options.pooling, head.dense
        #: The token that stands for an empty text, where the tokenizer makes nothing of one.
        self.filler = None if tokenizer("")["input_ids"] else tokenizer.eos_token_id or 0

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        if self.filler is not None:
            input_ids, attention_mask = _never_empty(input_ids, attention_mask, self.filler)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        if self.pooling == "stock":
            return self.hf_model(**inputs).logits
        encoder_decoder = self.hf_model.config.is_encoder_decoder
        base = self.hf_model.get_encoder() if encoder_decoder else self.hf_model.base_model
        states = base(**inputs).last_hidden_state
        lengths = attention_mask.sum(1, keepdim=True)
        if self.pooling == "mean":
            return self.dense((states * attention_mask[..., None]).sum(1) / lengths)
        if self.pooling == "last":
            states = states.gather(1, (lengths - 1)[..., None].expand(-1, -1, states.shape[-1]))
        return self.dense(states[:, 0])


def _never_empty(ids: Tensor, mask: Tensor, filler: int) -> tuple[Tensor, Tensor]:
    """Add a column of padding and unmask each row's first token, which is `filler` in an empty row."""
    rows = ids.shape[0]
    ids, mask = (torch.cat([each, each.new_zeros(rows, 1)], dim=1) for each in (ids, mask))
    return torch.where(mask > 0, ids, filler), torch.cat([mask.new_ones(rows, 1), mask[:, 1:]], dim=1)


def transformer_graph(model: Model, tokenizer: PreTrainedTokenizerBase) -> ModelProto:
    """Trace the run's transformer into a graph from the tokenizer's outputs to `features`."""
    backbone = cast(Transformer, model.backbone)
    config = backbone.hf_model.config
    names = ["input_ids", "attention_mask"]
    if "token_type_ids" in tokenizer.model_input_names and getattr(config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    sample = tokenizer(["a", "a b c d e"], padding=True, return_tensors="pt")
    inputs = {name: sample[name] for name in names}
    with _first_token_only(backbone):
        return traced(_Features(backbone, cast(Head, model.readout), tokenizer), inputs, config.model_type)


@contextmanager
def _first_token_only(backbone: Transformer) -> Iterator[None]:
    """Make the last block compute only the first token after its attention, if the head reads no other.

    The residual connections broadcast that token's result, so the shapes that follow do not change.
    """
    with ExitStack() as hooks:
        for kind in ("attention_out", "ffn_in") if backbone.reads_first else ():
            if last := backbone.sites(kind).get(Site(kind, backbone.depth - 1)):
                hooks.enter_context(last.module.register_forward_pre_hook(lambda _, given: given[0][:, :1]))
        yield


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, padded_length: int | None, folder: Path) -> None:
    """Save tokenizer.json with its truncation and padding, to `padded_length` or to the longest row."""
    if not tokenizer.is_fast:
        raise UsageError(
            "cannot_export",
            f"The tokenizers library cannot run {type(tokenizer).__name__}, so an ONNX folder would not "
            "stand alone. Use --format transformers, or train on another --model.",
        )
    backend: Any = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.enable_truncation(tokenizer.model_max_length)
    backend.enable_padding(
        direction=tokenizer.padding_side,
        length=padded_length or None,
        pad_id=tokenizer.pad_token_id,
        pad_token=tokenizer.pad_token,
    )
    backend.save(str(folder / "tokenizer.json"))
