"""Adapter tuning (Houlsby et al. 2019), and the bottleneck modules that other methods also insert."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from torch import Tensor, nn

from gluetune.core.forward import Layer, TokenwiseEdit, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.peft import Activation, AdapterOptions
from gluetune.methods.peft.sites import site_name
from gluetune.methods.transformer import transformer_of

Init = Literal["houlsby", "normal", "zero"]
_WIDTH, _T5_REDUCTION = 64, 32


class Adapter(Part):
    """Adds a bottleneck after each block's attention and feed-forward layers, and also trains the norms."""

    options: AdapterOptions

    def attach(self, model: Model) -> None:
        on_t5 = transformer_of(model).family.text_to_text

        def bottleneck(inputs: int) -> Bottleneck:
            usual = max(1, inputs // _T5_REDUCTION) if on_t5 else _WIDTH
            return Bottleneck(inputs, self.options.width or usual, activation=self.options.activation)

        self.adapters = adapt_sublayers(model, bottleneck)
        for norm in model.backbone.norms():
            norm.requires_grad_(True)


_ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "swish": nn.SiLU,
}


def linear_layer(inputs: int, outputs: int, init: Init) -> nn.Linear:
    """Return a linear layer with a zero bias.

    Args:
        inputs: The input width.
        outputs: The output width.
        init: `houlsby` draws N(0, 0.01) cut at two deviations, and `normal` draws N(0, 0.02) as BERT does.
            `zero` keeps torch's default here, and makes a `Bottleneck` zero its up-projection.
    """
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.bias)
    if init == "houlsby":
        nn.init.trunc_normal_(layer.weight, std=0.01, a=-0.02, b=0.02)
    elif init == "normal":
        nn.init.normal_(layer.weight, std=0.02)
    return layer


class Bottleneck(nn.Module):
    """Computes `up(activation(down(x)))`, from `inputs` through `width` to `outputs`, or back to `inputs`."""

    def __init__(
        self,
        inputs: int,
        width: int,
        outputs: int | None = None,
        *,
        activation: Activation = "gelu",
        init: Init = "houlsby",
    ) -> None:
        super().__init__()
        self.down = linear_layer(inputs, width, init)
        self.activation = _ACTIVATIONS[activation]()
        self.up = linear_layer(width, outputs or inputs, init)
        if init == "zero":
            nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.activation(self.down(x)))


def adapt_sublayers(
    model: Model, make: Callable[[int], nn.Module], kinds: Sequence[str] = ("attention_out", "ffn_out")
) -> nn.ModuleDict:
    """Turn the output h of some sublayers into `h + branch(h)`, before their dropout and residual.

    Args:
        model: The model whose backbone is edited. Its cross-attention is left alone.
        make: Returns a new branch, given the width of h. It must treat each token alone.
        kinds: The kinds of site to adapt.

    Returns:
        The branches by site name, which the calling part must keep as an attribute.
    """
    branches = nn.ModuleDict()
    for kind in kinds:
        for site, projection in model.backbone.sites(kind).items():
            if site.stack != "cross":
                branch = make(projection.shape[0])
                branches[site_name(site)] = branch
                model.backbone.edit(site, _Residual(branch))
    return branches


class _Residual(TokenwiseEdit):
    """Edits a layer's output h to `h + branch(h)`."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        h = inner(x)
        return h + self.branch(h)
