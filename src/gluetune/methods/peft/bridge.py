"""The peft library's adapter types, as edits of our sites.

peft is given stand-ins for the chosen layers, never the stock model. So the backbone keeps its weights'
names and its other edits, every family is packed or padded as usual, and a fused layer's shares stay apart.
"""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Annotated, Any, get_type_hints

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn

from gluetune.core.forward import Layer, Site, Where
from gluetune.core.interfaces import Part, Projection
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.errors import UsageError, needing_extra, unknown
from gluetune.messages import log
from gluetune.methods.peft import bridge_options
from gluetune.methods.peft.bridge_options import BridgeOptions
from gluetune.methods.peft.sites import chosen_sites, site_name

with needing_extra("peft", "--method peft"):
    import peft

_NOT_OFFERED = {
    # These would reach past the chosen layers, or start them from data that peft is not shown.
    *(
        "bias",
        "ensure_weight_tying",
        "fan_in_fan_out",
        "inference_mode",
        "init_lora_weights",
        "megatron_core",
    ),
    # These act only on GPTQ layers, on convolutions or on peft's own files.
    *("qalora_group_size", "save_only_topk_weights", "save_projection", "use_effective_conv2d", "use_qalora"),
    # peft makes this 1 wherever it cannot compile a CUDA kernel, so a run would not load on another machine.
    "boft_n_butterfly_factor",
}
_Share = Annotated[float, Field(ge=0, lt=1)]
# peft checks few of its options, so a bad one may fail as any of these.
_FAILURES = (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError)


class Bridge(Part):
    options: BridgeOptions

    def attach(self, model: Model) -> None:
        kind = bridge_options.TYPES[self.options.type]
        self._sites = chosen_sites(model, self.options.sites or kind.sites, "peft.sites")
        self._folded = False
        stand_ins = {site_name(site): _stand_in(projection) for site, projection in self._sites.items()}
        settings = {"target_modules": list(stand_ins), **kind.settings}
        if self.options.type == "ia3":  # It scales a feed-forward layer's input, and any other's output.
            settings["feedforward_modules"] = [name for name in stand_ins if name.endswith("ffn_out")]
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind.name)]
        self.tuner = self._tuner(nn.ModuleDict(stand_ins), config, settings)
        for site, stand_in in zip(self._sites, stand_ins.values(), strict=True):
            del stand_in.weight, stand_in.bias
            model.backbone.edit(site, self._edit)
        self.register_state_dict_post_hook(_each_tensor_once)

    def _tuner(self, layers: Any, config: Any, settings: Mapping[str, Any]) -> Any:
        given = _typed(config, self.options.model_extra or {})
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as remarks:
                warnings.filterwarnings(
                    "ignore", "Failed to load the CUDA extension|Setting boft_n_butterfly"
                )
                tuner = peft.get_peft_model(layers, config(**{**settings, **given})).base_model
            for layer in layers.values():  # Some options fail only in a pass.
                layer.eval()(torch.zeros(1, layer.get_base_layer().in_features))
        except _FAILURES as error:
            raise UsageError(
                "bad_option",
                f"peft refuses {self.options.type} on this model: {str(error).strip().rstrip('.')}. "
                "Change its options with --set peft.KEY=VALUE.",
            ) from error
        for remark in dict.fromkeys(str(own.message) for own in remarks if own.category is UserWarning):
            log.warning("peft: %s", remark)  # Such as that it changed a size to fit a layer.
        return tuner

    def _edit(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        if self._folded:
            return inner(x)
        # Some types add in place, and a fused layer's share is a view of all three.
        fused = self._sites[where.site].shares > 1
        return self._adapted(where.site, (lambda rows: inner(rows).clone()) if fused else inner, x)

    def _adapted(self, site: Site, inner: Layer, x: Tensor) -> Tensor:
        layer = self.tuner.model[site_name(site)]
        projection, stand_in = self._sites[site], layer.get_base_layer()
        stand_in.weight, stand_in.bias, stand_in.forward = projection.weight, projection.bias, inner
        try:
            return layer(x)
        finally:
            del stand_in.weight, stand_in.bias, stand_in.forward

    @torch.no_grad()
    def merge(self, model: Model) -> bool:
        """An adapted layer that is still affine is known by what it makes of zero and of each unit vector."""
        if self._folded:
            return True
        folded = [self._as_affine(site, projection) for site, projection in self._sites.items()]
        if None in folded:
            return False
        for projection, (weight, bias) in zip(self._sites.values(), filter(None, folded), strict=True):
            projection.weight.copy_(weight)
            if (own_bias := projection.bias) is not None:
                own_bias.copy_(bias)
            for parameter in projection.module.parameters():
                model.backbone.mark_altered(parameter)
        self._folded = True
        return True

    def _as_affine(self, site: Site, projection: Projection) -> tuple[Tensor, Tensor] | None:
        weight, own_bias = projection.weight, projection.bias
        adapted = partial(self._adapted, site, lambda x: nn.functional.linear(x, weight, own_bias))
        inputs = weight.shape[1]
        bias = adapted(weight.new_zeros(1, inputs))[0]
        matrix = (adapted(torch.eye(inputs).to(weight)) - bias).T
        probe = torch.randn(4, inputs, generator=generator("fold")).to(weight)
        stored = nn.functional.linear(probe, matrix, None if own_bias is None else bias)
        return (matrix, bias) if torch.allclose(adapted(probe), stored, rtol=1e-3, atol=1e-3) else None


def _stand_in(projection: Projection) -> nn.Linear:
    """With copies, from which some types take their starting values."""
    weight, bias = projection.weight, projection.bias
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format), False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), False)
    return layer


def _typed(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """peft's configurations check few types, and `--set` gives text."""
    hints = get_type_hints(config)
    scalars = [own.name for own in fields(config) if isinstance(own.default, int | float | str)]
    known = [name for name in scalars if name not in _NOT_OFFERED]
    typed = {}
    for name, value in given.items():
        if name not in known:
            raise unknown("option", f"peft.{name}", (f"peft.{own}" for own in ("type", "sites", *known)))
        try:
            typed[name] = TypeAdapter(_Share if name.endswith("dropout") else hints[name]).validate_python(
                value
            )
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise UsageError("bad_option", f"peft.{name} is {value!r}: {reason}.") from None
    return typed


def _each_tensor_once(part: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Types such as VeRA and VB-LoRA hand one tensor to every layer."""
    first = {prefix + name for name, _ in chain(part.named_parameters(), part.named_buffers())}
    for name in [name for name in state if name.startswith(prefix) and name not in first]:
        del state[name]
