"""The peft library's adapter types, as edits of our sites.

peft is given stand-ins for the chosen layers, never the stock model. So the backbone keeps its weights'
names and its other edits, every family is packed or padded as usual, and a fused layer's shares stay apart.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from gluetune.core.axes import Part, Projection
from gluetune.core.model import Model
from gluetune.core.passes import Site, Where
from gluetune.core.seeds import generator
from gluetune.errors import UsageError, needing_extra, unknown
from gluetune.methods.peft import bridged
from gluetune.methods.peft.bridged import BridgeOptions
from gluetune.methods.peft.sites import chosen_sites, site_name

with needing_extra("peft", "--method peft"):
    import peft

#: These would reach past the chosen layers, or start them from data that peft is not shown.
_NOT_OFFERED = frozenset(
    ["bias", "ensure_weight_tying", "fan_in_fan_out", "inference_mode", "init_lora_weights", "megatron_core"]
)


class Bridge(Part):
    options: BridgeOptions

    def attach(self, model: Model) -> None:
        kind = bridged.TYPES[self.options.type]
        self._sites = chosen_sites(model, self.options.sites or kind.sites, "peft.sites")
        self._folded = False
        stand_ins = {site_name(site): _stand_in(projection) for site, projection in self._sites.items()}
        settings = {"target_modules": list(stand_ins), **kind.settings}
        if self.options.type == "ia3":  # It scales a feed-forward layer's input, and any other's output.
            settings["feedforward_modules"] = [name for name in stand_ins if name.endswith("ffn_out")]
        self.tuner = self._tuner(
            nn.ModuleDict(stand_ins), peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind.name)], settings
        )
        for site, stand_in in zip(self._sites, stand_ins.values(), strict=True):
            del stand_in.weight, stand_in.bias
            model.backbone.edit(site, self._edit)
        self.register_state_dict_post_hook(_each_tensor_once)

    def _tuner(self, layers: Any, config: Any, settings: Mapping[str, Any]) -> Any:
        given = _typed(config, self.options.model_extra or {})
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about the stock models' layers.
                return peft.get_peft_model(layers, config(**{**settings, **given})).base_model
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            raise UsageError(
                "bad_option",
                f"peft refuses {self.options.type} on this model: {str(error).strip().rstrip('.')}. "
                "Change its options with --set peft.KEY=VALUE.",
            ) from error

    def _edit(self, inner: Callable[[Tensor], Tensor], x: Tensor, where: Where) -> Tensor:
        if self._folded:
            return inner(x)
        # Some types add in place, and a fused layer's share is a view of all three.
        fused = self._sites[where.site].shares > 1
        return self._adapted(where.site, (lambda rows: inner(rows).clone()) if fused else inner, x)

    def _adapted(self, site: Site, inner: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        layer = self.tuner.model[site_name(site)]
        projection, stand_in = self._sites[site], layer.get_base_layer()
        stand_in.weight, stand_in.bias, stand_in.forward = projection.weight, _bias(projection), inner
        try:
            return layer(x)
        finally:
            del stand_in.weight, stand_in.bias, stand_in.forward

    @torch.no_grad()
    def fold(self, model: Model) -> bool:
        """An adapted layer that is still affine is known by what it makes of zero and of each unit vector."""
        if self._folded:
            return True
        folded = [self._as_affine(site, projection) for site, projection in self._sites.items()]
        if None in folded:
            return False
        for projection, (weight, bias) in zip(self._sites.values(), filter(None, folded), strict=True):
            projection.weight.copy_(weight)
            if (own_bias := _bias(projection)) is not None:
                own_bias.copy_(bias)
            for parameter in projection.module.parameters():
                model.backbone.mark_altered(parameter)
        self._folded = True
        return True

    def _as_affine(self, site: Site, projection: Projection) -> tuple[Tensor, Tensor] | None:
        weight, own_bias = projection.weight, _bias(projection)
        adapted = partial(self._adapted, site, lambda x: nn.functional.linear(x, weight, own_bias))
        inputs = weight.shape[1]
        bias = adapted(weight.new_zeros(1, inputs))[0]
        matrix = (adapted(torch.eye(inputs).to(weight)) - bias).T
        probe = torch.randn(4, inputs, generator=generator("fold")).to(weight)
        stored = nn.functional.linear(probe, matrix, None if own_bias is None else bias)
        return (matrix, bias) if torch.allclose(adapted(probe), stored, rtol=1e-3, atol=1e-3) else None


def _bias(projection: Projection) -> Tensor | None:
    whole = projection.module.bias
    return None if whole is None else whole.chunk(projection.shares)[projection.share]


def _stand_in(projection: Projection) -> nn.Linear:
    """With copies, from which some types take their starting values."""
    weight, bias = projection.weight, _bias(projection)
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
            typed[name] = TypeAdapter(hints[name]).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise UsageError("bad_option", f"peft.{name} is {value!r}: {reason}.") from None
    return typed


def _each_tensor_once(part: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Types such as VeRA and VB-LoRA hand one tensor to every layer."""
    first = {prefix + name for name, _ in chain(part.named_parameters(), part.named_buffers())}
    for name in [name for name in state if name.startswith(prefix) and name not in first]:
        del state[name]
