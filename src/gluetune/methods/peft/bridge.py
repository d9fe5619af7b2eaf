"""The bridge to the peft library, which applies its adapter types as edits of gluetune's sites.

peft is given proxies of the chosen layers, never the Hugging Face model. So the backbone keeps its weights'
names and its other edits, every family is packed or padded as usual, and a fused layer's query, key and value
can be adapted separately.
"""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Annotated, Any, get_type_hints

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn

from gluetune.backbones.compact import CompactWeight, values_of
from gluetune.core.forward import Layer, Site, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.projection import Projection
from gluetune.core.seeds import generator
from gluetune.errors import UsageError, needing_extra, unknown
from gluetune.messages import log
from gluetune.methods.peft import bridge_options
from gluetune.methods.peft.bridge_options import BridgeOptions, PeftType
from gluetune.methods.peft.sites import chosen_sites, site_name

with needing_extra("peft", "--method peft"):
    import peft

_NOT_OFFERED = {
    # These would reach past the chosen layers, or start them from data that peft is not shown.
    *("bias", "ensure_weight_tying", "fan_in_fan_out", "inference_mode"),
    *("init_lora_weights", "megatron_core"),
    # These act only on GPTQ layers, on convolutions or on peft's own files.
    *("qalora_group_size", "save_only_topk_weights", "save_projection", "use_effective_conv2d", "use_qalora"),
    # peft makes this 1 wherever it cannot compile a CUDA kernel, so a run would not load on another machine.
    "boft_n_butterfly_factor",
}
_HARMLESS_WARNINGS = "Failed to load the CUDA extension|Setting boft_n_butterfly"
# PiSSA is initialised whenever a run loads, so wide layers take its paper's fast, randomised SVD.
_WIDEST_FOR_FULL_SVD = 1024
_Probability = Annotated[float, Field(ge=0, lt=1)]
# peft checks few of its options, so a bad one may fail as any of these.
_FAILURES = (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError)


class Bridge(Part):
    """Trains one of the peft library's adapter types, such as DoRA or IA3, on the chosen linear layers."""

    options: BridgeOptions

    def attach(self, model: Model) -> None:
        kind = bridge_options.TYPES[self.options.type]
        self._adapt(
            model, kind._replace(sites=self.options.sites or kind.sites), self.options.model_extra or {}
        )

    def _adapt(self, model: Model, kind: PeftType, given: Mapping[str, Any], method: str = "peft") -> None:
        """Put adapters of that `kind` on its sites, with the options that the user has `given` to peft."""
        self._sites = chosen_sites(model, kind.sites, f"{method}.sites")
        self._merged = False
        proxies = {site_name(site): _proxy(projection) for site, projection in self._sites.items()}
        settings = {"target_modules": list(proxies), **kind.settings}
        if kind.name == "IA3":  # It scales a feed-forward layer's input, and any other's output.
            settings["feedforward_modules"] = [name for name in proxies if name.endswith("ffn_out")]
        widest = max(min(projection.shape) for projection in self._sites.values())
        if settings.get("init_lora_weights") == "pissa" and widest > _WIDEST_FOR_FULL_SVD:
            settings["init_lora_weights"] = "pissa_niter_16"
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind.name)]
        self.tuner = self._tuner(
            nn.ModuleDict(proxies), config, settings | _parse_options(config, given), method
        )
        layers = self.tuner.model.items() if "init_lora_weights" in settings else ()
        self.starts = nn.ModuleDict({name: _StartingUpdate(layer) for name, layer in layers})
        for site, proxy in zip(self._sites, proxies.values(), strict=True):
            del proxy.weight, proxy.bias
            model.backbone.edit(site, self._edit)
        self.register_state_dict_post_hook(_drop_shared_duplicates)

    def _tuner(self, layers: Any, config: Any, settings: Mapping[str, Any], method: str) -> Any:
        """Let peft wrap the proxy `layers`, and explain it if peft refuses the `settings`."""
        try:
            if "init_lora_weights" in settings and settings.get("use_dora"):
                raise ValueError("DoRA's norms would be those of the whole weight, not of its residual")
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
                warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
                tuner = peft.get_peft_model(layers, config(**settings)).base_model
            for layer in layers.values():  # Some options fail only in a pass.
                layer.eval()(torch.zeros(1, layer.get_base_layer().in_features))
        except _FAILURES as error:
            name = getattr(self.options, "type", method)
            raise UsageError(
                "bad_option",
                f"peft refuses {name} on this model: {str(error).strip().rstrip('.')}. "
                f"Change its options with --set {method}.KEY=VALUE.",
            ) from error
        for message in dict.fromkeys(str(item.message) for item in caught if item.category is UserWarning):
            log.warning("peft: %s", message)  # For example, peft may change a size to fit a layer.
        return tuner

    def _edit(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        if self._merged:
            return inner(x)
        # Some types add in place, and one output of a fused QKV layer is a view of all three.
        fused = self._sites[where.site].num_chunks > 1
        return self._adapted(where.site, (lambda rows: inner(rows).clone()) if fused else inner, x)

    def _adapted(self, site: Site, inner: Layer, x: Tensor) -> Tensor:
        """Run peft's adapter at `site`, with its proxy standing for the real layer `inner`."""
        layer = self.tuner.model[site_name(site)]
        projection, proxy = self._sites[site], layer.get_base_layer()
        if self.starts:
            inner = partial(self.starts[site_name(site)], inner)
        proxy.weight, proxy.bias, proxy.forward = _readable(projection), projection.bias, inner
        try:
            return layer(x)
        finally:
            del proxy.weight, proxy.bias, proxy.forward

    @torch.no_grad()
    def merge(self, model: Model) -> bool:
        """Write each adapted layer into the backbone's weights, and return False if any is not affine."""
        if self._merged:
            return True
        merged = [self._as_affine(site, projection) for site, projection in self._sites.items()]
        if None in merged:
            return False
        for projection, (weight, bias) in zip(self._sites.values(), filter(None, merged), strict=True):
            projection.assign(weight, bias)
            for parameter in projection.module.parameters():
                model.backbone.mark_altered(parameter)
        self._merged = True
        return True

    def _as_affine(self, site: Site, projection: Projection) -> tuple[Tensor, Tensor] | None:
        """Return an adapted layer's weight and bias, or None if they cannot reproduce it.

        They are read off its outputs for zero and for each unit vector, and checked on random inputs.
        """
        weight, layer_bias = projection.weight, projection.bias
        adapted = partial(self._adapted, site, lambda x: nn.functional.linear(x, weight, layer_bias))
        inputs = weight.shape[1]
        bias = adapted(weight.new_zeros(1, inputs))[0]
        matrix = (adapted(torch.eye(inputs).to(weight)) - bias).T
        probe = torch.randn(4, inputs, generator=generator("fold")).to(weight)
        stored = nn.functional.linear(probe, matrix, None if layer_bias is None else bias)
        return (matrix, bias) if torch.allclose(adapted(probe), stored, rtol=1e-3, atol=1e-3) else None


class _StartingUpdate(nn.Module):
    """Takes an adapter's starting update out of the layer under it.

    For PiSSA and OLoRA, peft subtracts that update from the pretrained weight. Subtracting its product
    gives the same outputs, and leaves the weight frozen, shared and perhaps quantised.
    """

    a: Tensor
    b: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        a, b = (factor["default"].weight.detach() for factor in (layer.lora_A, layer.lora_B))
        self.register_buffer("a", a.clone(memory_format=torch.contiguous_format))
        self.register_buffer("b", (layer.scaling["default"] * b).contiguous())

    def forward(self, inner: Layer, x: Tensor) -> Tensor:
        return inner(x) - nn.functional.linear(nn.functional.linear(x, self.a), self.b)


def _readable(projection: Projection) -> Tensor:
    """Return a layer's weight, `[outputs, inputs]`, without making a compact one stay in fp32."""
    weight = projection.module.weight
    if (
        isinstance(weight, CompactWeight)
        and isinstance(projection.module, nn.Linear)
        and projection.num_chunks == 1
    ):
        return copy.deepcopy(weight)  # This shares its storage, and is widened only by a type that reads it.
    return projection.select(values_of(weight))


def _proxy(projection: Projection) -> nn.Linear:
    """Return a linear layer with copies of a layer's weights, from which some types take starting values."""
    weight, bias = _readable(projection), projection.bias
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    if not isinstance(weight, CompactWeight):
        weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format), False)
    layer.weight = weight
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), False)
    return layer


def _parse_options(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `--set peft.KEY=VALUE` text to the types of peft's `config` class, refusing unknown keys."""
    hints = get_type_hints(config)
    scalars = [field.name for field in fields(config) if isinstance(field.default, int | float | str)]
    known = [name for name in scalars if name not in _NOT_OFFERED]
    typed = {}
    for name, value in given.items():
        if name not in known:
            raise unknown("option", f"peft.{name}", (f"peft.{key}" for key in ("type", "sites", *known)))
        hint = _Probability if name.endswith("dropout") else hints[name]
        try:
            typed[name] = TypeAdapter(hint).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it should")
            raise UsageError("bad_option", f"peft.{name} is {value!r}: {reason}.") from None
    return typed


def _drop_shared_duplicates(part: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Keep each tensor once in the state dict, since VeRA and VB-LoRA share one among all layers."""
    first = {prefix + name for name, _ in chain(part.named_parameters(), part.named_buffers())}
    for name in [name for name in state if name.startswith(prefix) and name not in first]:
        del state[name]
