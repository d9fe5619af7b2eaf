"""What a run adds to a stock model, written into plain weights."""

from typing import cast

import torch
from torch import Tensor, nn

from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model
from gluetune.exporting.formats import FORMATS, Format, Obstacles, check_fits
from gluetune.readouts.answers import Decision, Number


def weight_obstacles(model: Model) -> Obstacles:
    """Those that only the run's weights reveal."""
    obstacles: dict[Format, str] = {}
    backbone = model.backbone
    if isinstance(backbone, Transformer):
        changed = {id(weight) for weight in backbone.head_weights().values()}
        if any(id(site.module.weight) in changed for site in backbone.sites("query").values()):
            obstacles["peft"] = (
                "it started from a run that changed the base model, which an adapter leaves out"
            )
    if _layer(model).bias is None and deciding_layer(model)[1].any():
        reason = "a decoder's stock head has no bias to hold class weights, thresholds or a number's centre"
        obstacles |= dict.fromkeys(("transformers", "peft"), reason)
    return obstacles


def fold_parts(model: Model, format: Format, method: str) -> None:
    for name, part in model.parts.items():
        stays_apart = format == "peft" and name == "lora"
        if not stays_apart and not part.fold(model):
            check_fits(format, dict.fromkeys(FORMATS, f"{name} cannot be folded into the weights"), method)


def calibrated_layer(model: Model) -> tuple[Tensor, Tensor]:
    """The weight and bias that give calibrated logits, or a number in its own unit."""
    layer, answer = _layer(model), model.readout.answer
    weight = layer.weight.detach()
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    if isinstance(answer, Decision):
        return weight / answer.temperature, answer.calibrated(bias)
    assert isinstance(answer, Number)
    return weight * answer.unit, bias * answer.unit + answer.centre


def deciding_layer(model: Model) -> tuple[Tensor, Tensor]:
    """The weight and bias whose largest output, or whose positive outputs, are the run's decision."""
    weight, bias = calibrated_layer(model)
    answer = model.readout.answer
    return weight, (bias + answer.offsets if isinstance(answer, Decision) else bias)


def _layer(model: Model) -> nn.Linear:
    return cast(nn.Linear, model.readout.layer)
