"""Choosing the number format in which a model multiplies, and setting a model up for int8."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from gluetune.backbones.int8 import calibration, product
from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.methods import registry
from gluetune.methods.basic import BF16, COMPILED, INT8, REDUCED
from gluetune.methods.transformer import transformer_of
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.recipes.resolve import refuse_clashes, traits
from gluetune.recipes.spec import Spec
from gluetune.runs.folder import RunFolder, damaged

# In a narrower model, rounding the inputs takes as long as the integer product saves.
_NARROWEST_FOR_INT8 = 256


def demanded(asked: str, device: torch.device) -> list[Spec]:
    """Return the piece for the format that `--precision` names, if it names a reduced one."""
    if asked == "int8":
        _require_kernel(device)
    return [REDUCED[asked]] if asked in REDUCED else []


def offered(
    asked: str, named: Sequence[Spec], pretrained: Pretrained | None, device: torch.device
) -> list[Spec]:
    """Return the format that is faster than fp32 here, which the run uses unless one of its pieces bars it.

    int8 changes a score more than bf16 does, so only a method that is chosen for its speed takes it unasked.
    """
    if asked != "auto" or pretrained is None:
        return []
    if bf16_is_fast(device):
        return [BF16]
    suits_int8 = "favours_speed" in traits(named) and pretrained.width >= _NARROWEST_FOR_INT8
    # It keeps integers beside the fp32 weights, for which a large model has no room.
    return [INT8] if suits_int8 and not pretrained.is_large and product.is_fast(device) else []


def for_prediction(
    runtime: Runtime, recipe: Recipe | None, pretrained: Pretrained | None, device: torch.device
) -> str:
    """Return the format in which to predict with a run, or with a classifier that has no `recipe`.

    Unless told otherwise, a run that was scored in fp32 or int8 stays so, and thus predicts the same.
    """
    asked = runtime.precision
    if asked == "auto":
        trained = recipe.precision if recipe else None
        allows_int8 = product.has_kernel(device) and not (runtime.compile or runtime.quantize)
        if trained == "fp32" or (trained == "int8" and allows_int8):
            return trained
        return "bf16" if trained != "int8" and bf16_is_fast(device) else "fp32"
    if asked == "int8":
        if pretrained is None:  # It has no layers to speed up, but may be in an ensemble with some that do.
            return "fp32"
        _require_kernel(device)
        _require_layers(recipe, pretrained)
        refuse_clashes([INT8, COMPILED] if runtime.compile else [])
    return asked


def set_up_int8(model: Model, pretrained: Pretrained, device: torch.device, run: RunFolder | None) -> None:
    """Make a model that has no parts yet multiply in int8, as `run` did if it has a calibration."""
    _require_kernel(device)
    backbone = transformer_of(model)
    if run and run.int8_scales.exists():
        calibration.use_int8(backbone, _read(run.int8_scales))
    else:
        calibration.use_int8(backbone, calibration.calibrate(backbone, pretrained.max_positions))


def save_calibration(model: Model, recipe: Recipe, run: RunFolder) -> None:
    """Keep an int8 run's calibration, so that it rounds the same when it is resumed or loaded."""
    if recipe.precision == "int8":
        with replacing(run.int8_scales) as draft:
            draft.write_bytes(save(dict(calibration.calibration_of(transformer_of(model)))))


def _read(path: Path) -> calibration.Calibration:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise damaged(path, "it cannot be read", "delete this file, which is then measured anew") from error


def _require_kernel(device: torch.device) -> None:
    if product.has_kernel(device):
        return
    if device.type == "cpu":
        fault = "this processor or this build of torch is not one. Use --precision fp32"
    else:
        fault = f"the device is {device}. Use --precision bf16 or fp32 there, or --device cpu"
    raise UsageError("unsupported", f"int8 needs an x86 CPU with AVX2 and torch's oneDNN, and {fault}.")


def _require_layers(recipe: Recipe | None, pretrained: Pretrained) -> None:
    """Refuse to predict in int8 with a model whose products it could not take over."""
    specs = registry.every_spec()
    faults = [
        f"{name}: {reason}"
        for name in (recipe.names("part") if recipe else ())
        for trait, reason in INT8.bars.items()
        if trait in specs[name].has
    ]
    if not pretrained.family.stacks:
        faults.append(f"{pretrained.config.model_type} models: gluetune cannot find their linear layers")
    if faults:
        raise UsageError("bad_combination", f"{INT8.name} cannot be used with {faults[0]}. Drop the option.")
