"""A small model as an ONNX graph, from tokens to the features that its last layer reads."""

from pathlib import Path
from typing import cast

import torch
from onnx import ModelProto
from tokenizers import Tokenizer
from torch import Tensor, nn

from gluetune.core.model import Model
from gluetune.exporting.tracing import traced
from gluetune.methods.small.backbone import Text, WordBackbone
from gluetune.methods.small.head import WordHead

# Long enough for every network's filters, and for the tracer not to treat the length as a special case.
_SAMPLE_LENGTH = 24
#: For each of ONNX's gates, its index in torch's order.
_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


class _Features(nn.Module):
    """Maps padded word ids to what the run's last layer reads. A pair's texts are encoded apart."""

    def __init__(self, backbone: WordBackbone, head: WordHead) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        lengths = attention_mask.sum(1, keepdim=True)
        if token_type_ids is None:
            return self._read(input_ids, torch.zeros_like(lengths), lengths)
        second = token_type_ids.sum(1, keepdim=True)
        first = lengths - second
        return self.head.joined(
            self._read(input_ids, torch.zeros_like(first), first), self._read(input_ids, first, second)
        )

    def _read(self, ids: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
        """Encode each row's `lengths` tokens from position `starts`. Both are `[rows, 1]`."""
        network = self.backbone.network
        positions = torch.arange(ids.shape[1] + network.shortest)
        mask = positions < lengths
        text_ids = ids.gather(1, (starts + positions) * mask)
        return network(Text(self.backbone.vectors(text_ids) * mask[..., None], mask, text_ids))


class _Recurrence(nn.Module):
    """Stands in for an LSTM or GRU as ONNX's operator. Tracing torch's would fix the length."""

    def __init__(self, rnn: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.operator, self.units = rnn.mode, rnn.hidden_size
        order = _GATE_ORDERS[rnn.mode]
        w, r, *biases = (
            each.unflatten(0, (len(order), -1))[order].flatten(0, 1) for each in rnn.parameters()
        )
        self.w, self.r, self.b = (nn.Buffer(tensor.detach()[None]) for tensor in (w, r, torch.cat(biases)))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        gru_settings = {"linear_before_reset": 1} if self.operator == "GRU" else {}
        states = torch.onnx.ops.symbolic(
            self.operator,
            (x.transpose(0, 1), self.w, self.r, self.b),
            {"hidden_size": self.units, **gru_settings},
            dtype=x.dtype,
            shape=(x.shape[1], 1, x.shape[0], self.units),
        )
        return states[:, 0].transpose(0, 1), None


def word_graph(model: Model) -> ModelProto:
    """Trace a small model into a graph from the tokenizer's outputs to `features`. This changes `model`."""
    backbone, head = cast(WordBackbone, model.backbone), cast(WordHead, model.readout)
    backbone.vectors.fold()
    for path, module in list(backbone.named_modules()):
        if isinstance(module, nn.LSTM | nn.GRU):
            backbone.set_submodule(path, _Recurrence(module))
    shape = (3, min(_SAMPLE_LENGTH, head.max_length))
    sample = {name: torch.ones(shape, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    if head.compare is not None:  # A pair, whose first text has two tokens.
        sample["token_type_ids"] = (torch.arange(shape[1]) >= 2).long().repeat(3, 1)
    return traced(_Features(backbone, head), sample, type(backbone.network).__name__)


def write_word_tokenizer(model: Model, folder: Path) -> None:
    """Save a small model's tokenizer.json, with its truncation and padding."""
    tokenizer = Tokenizer.from_str(cast(WordBackbone, model.backbone).vectors.tokenizer.to_str())
    tokenizer.enable_truncation(cast(WordHead, model.readout).max_length)
    tokenizer.enable_padding()
    tokenizer.save(str(folder / "tokenizer.json"))
