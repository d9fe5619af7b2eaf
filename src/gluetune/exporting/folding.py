"""What a run adds to a stock model, written into plain weights."""

from typing import cast, get_args

import torch
from torch import Tensor, nn

from gluetune.backbones.transformer import Transformer
from gluetune.core.model import Model
from gluetune.exporting.formats import FORMATS, Format, Obstacles
from gluetune.methods.peft.site_names import LinearSite
from gluetune.readouts.answers import Decision, Number


def weight_obstacles(model: Model) -> Obstacles:
    """Those that only the run's weights reveal."""
    obstacles: dict[Format, str] = {}
    backbone = model.backbone
    if isinstance(backbone, Transformer):
        changed = {id(weight) for weight in backbone.head_weights().values()}
        layers = [site.module for kind in get_args(LinearSite) for site in backbone.sites(kind).values()]
        if any(id(own) in changed for layer in layers for own in layer.parameters()):
            obstacles["peft"] = "it or a run before it changed the base model, which an adapter leaves out"
    if _layer(model).bias is None and deciding_layer(model)[1].any():
        reason = "a decoder's stock head has no bias to hold class weights, thresholds or a number's centre"
        obstacles |= dict.fromkeys(("transformers", "peft"), reason)
    return obstacles


def fold_parts(model: Model, *, keeps_lora: bool = False) -> Obstacles:
    """Fold every part that can be. One that cannot rules out every format. q8bert has its own graph."""
    for name, part in model.parts.items():
        if name != "q8bert" and not (keeps_lora and name == "lora") and not part.merge(model):
            return dict.fromkeys(FORMATS, f"what {name} adds to this model cannot be folded into its weights")
    return {}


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
