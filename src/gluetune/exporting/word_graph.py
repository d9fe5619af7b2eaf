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

# No small size is special to the tracer at this one, and every network's windows fit it.
_SAMPLE_LENGTH = 24
#: Where ONNX's gates lie among torch's.
_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


class _Features(nn.Module):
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
        network = self.backbone.network
        places = torch.arange(ids.shape[1] + network.shortest)
        mask = places < lengths
        own = ids.gather(1, (starts + places) * mask)
        return network(Text(self.backbone.vectors(own) * mask[..., None], mask, own))


class _Recurrence(nn.Module):
    """ONNX's own LSTM or GRU. The tracer would fix the length of a stock one's output."""

    def __init__(self, stock: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.operator, self.units = stock.mode, stock.hidden_size
        order = _GATE_ORDERS[stock.mode]
        w, r, *biases = (
            own.unflatten(0, (len(order), -1))[order].flatten(0, 1) for own in stock.parameters()
        )
        self.w, self.r, self.b = (nn.Buffer(own.detach()[None]) for own in (w, r, torch.cat(biases)))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        settings = {"hidden_size": self.units} | (
            {"linear_before_reset": 1} if self.operator == "GRU" else {}
        )
        states = torch.onnx.ops.symbolic(
            self.operator,
            (x.transpose(0, 1), self.w, self.r, self.b),
            dict(settings),
            dtype=x.dtype,
            shape=(x.shape[1], 1, x.shape[0], self.units),
        )
        return states[:, 0].transpose(0, 1), None


def word_graph(model: Model) -> ModelProto:
    backbone, head = cast(WordBackbone, model.backbone), cast(WordHead, model.readout)
    backbone.vectors.fold()
    for path, module in list(backbone.named_modules()):
        if isinstance(module, nn.LSTM | nn.GRU):
            backbone.set_submodule(path, _Recurrence(module))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (head.compare is not None)]
    sample = {name: torch.ones(3, min(_SAMPLE_LENGTH, head.max_length), dtype=torch.int64) for name in names}
    sample.get("token_type_ids", torch.empty(1, 1))[:, :2] = 0
    return traced(_Features(backbone, head), sample, type(backbone.network).__name__)


def write_word_tokenizer(model: Model, folder: Path) -> None:
    tokenizer = Tokenizer.from_str(cast(WordBackbone, model.backbone).vectors.tokenizer.to_str())
    tokenizer.enable_truncation(cast(WordHead, model.readout).max_length)
    tokenizer.enable_padding()
    tokenizer.save(str(folder / "tokenizer.json"))
