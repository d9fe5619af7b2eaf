"""The `transformers` format: a stock sequence classifier."""

from pathlib import Path
from typing import cast

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model
from gluetune.exporting.folding import deciding_layer
from gluetune.tasks.task import Task

PROBLEM_TYPES = {
    "class": "single_label_classification",
    "multilabel": "multi_label_classification",
    "number": "regression",
}


def output_names(task: Task) -> list[str]:
    return list(task.classes or task.columns.get("label") or ["value"])


def write_classifier(model: Model, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    stock, task = with_last_layer(model), model.readout.task
    names = output_names(task)
    stock.config.id2label = dict(enumerate(names))
    stock.config.label2id = {name: index for index, name in enumerate(names)}
    stock.config.problem_type = PROBLEM_TYPES[task.kind]  # type: ignore[assignment]
    stock.config.pad_token_id = tokenizer.pad_token_id
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def with_last_layer(model: Model) -> PreTrainedModel:
    """The backbone's stock model, with the run's layer in the gap that its own was taken from."""
    backbone = cast(Transformer, model.backbone)
    stock, layer = backbone.hf_model, backbone.last_layer
    weight, bias = deciding_layer(model)
    layer.weight = nn.Parameter(weight.contiguous())
    if layer.bias is not None:
        layer.bias = nn.Parameter(bias)
    layer.out_features = len(weight)
    base = set(stock.base_model.modules())
    head = {path: module for path, module in stock.named_modules() if module not in base}
    *_, gap = (path for path, module in head.items() if isinstance(module, nn.Identity))
    stock.set_submodule(gap, layer)
    return stock
