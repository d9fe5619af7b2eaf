"""The options of the mixture-of-experts methods: which blocks to convert, and each router's settings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from gluetune.errors import UsageError
from gluetune.recipes.spec import Options, Several

_PAPERS_LAYER, _PAPERS_FEWEST_LAYERS = 10, 12

Layers = Annotated[
    Several[NonNegativeInt], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)
]


class ExpertOptions(Options):
    """The options that every mixture-of-experts method has."""

    layers: Layers = ()
    """The blocks to convert, counted from 0. Unless given, 10, or the second to last of fewer than 12."""
    decoder_layers: Layers = ()
    """The same for the decoder of an encoder-decoder, whose encoder `layers` counts."""
    experts: int = Field(8, ge=2, le=1024)
    """How many experts each converted block has."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Inside each expert, before the activation."""
    auxiliary: float = Field(0.01, ge=0)
    """The weight of the router's auxiliary loss, if it has one."""
    divide_bias: bool = False
    """Start each expert's last bias at a fraction of the dense one, as the authors' code does."""

    @property
    def slots(self) -> int:
        """How many experts are allocated."""
        return self.experts

    @property
    def most_active(self) -> int:
        """The most experts that one token can be sent to."""
        return self.slots

    def converted(self, depth: int) -> list[tuple[int, str]]:
        """Return the layer and stack of each block to convert, where the main stack has `depth` blocks."""
        named = {"main": self.layers, "decoder": self.decoder_layers}
        usual = _PAPERS_LAYER if depth >= _PAPERS_FEWEST_LAYERS else max(depth - 2, 0)
        blocks = [(layer, stack) for stack, layers in named.items() for layer in sorted(set(layers))]
        return blocks or [(usual, "main")]

    def check(self, config: Any, *, name: str) -> None:
        """Refuse options that contradict each other or the model's `config`. `name` is the method's."""
        if self.decoder_layers and not config.is_encoder_decoder:
            fault = f"needs an encoder-decoder, which a {config.model_type} model is not"
            raise _refusal(f"{name}.decoder_layers {fault}. Use {name}.layers.")
        decoder_depth = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", 0)
        for key, depth in {"layers": config.num_hidden_layers, "decoder_layers": decoder_depth}.items():
            if (last := max(getattr(self, key), default=-1)) >= depth:
                fault = f"names {last}, and this model has 0 to {depth - 1}"
                raise _refusal(f"{name}.{key} {fault}. Pick among those blocks.")


class TopKOptions(ExpertOptions):
    """The options of a router that sends each token to a fixed number of experts."""

    active: int = Field(4, ge=1)
    """How many experts fire for each token."""

    @property
    def most_active(self) -> int:
        return self.active

    def check(self, config: Any, *, name: str) -> None:
        if self.active > self.experts:
            fault = f"is {self.active}, and there are only {self.experts} experts to fire"
            raise _refusal(f"{name}.active {fault}. Lower it, or raise {name}.experts.")
        super().check(config, name=name)


class CosineOptions(TopKOptions):
    capacity: float | None = Field(None, ge=1)
    """Caps an expert at this multiple of an even load (the authors' 1.5). Rows then affect each other."""


class DynMoeOptions(ExpertOptions):
    pool: int = Field(16, ge=2, le=1024)
    """The most experts that can be live. `experts` of them are at the start."""

    @property
    def slots(self) -> int:
        return self.pool

    def check(self, config: Any, *, name: str) -> None:
        if self.experts > self.pool:
            fault = f"is {self.experts}, and the pool holds {self.pool}"
            raise _refusal(f"{name}.experts {fault}. Lower it, or raise {name}.pool.")
        _check_directions(self.pool, f"{name}.pool", config)
        super().check(config, name=name)


class StarOptions(TopKOptions):
    mixing: bool = True
    """Train R, which mixes the basis. False is the ablation "No R"."""
    interpolation: bool = True
    """Blend in a linear gate. False is the ablation "No Interpolation"."""
    basis: Literal["learned", "random"] = "learned"
    """`random` is the ablation "Random basis": orthonormal and fixed."""
    basis_rate: float = Field(2e-5, gt=0)
    """γ, the rate of the Hebbian update."""
    iterations: int = Field(1, ge=1)
    """m, the Hebbian updates per batch."""
    test_time: bool = False
    """Go on updating the basis on the rows being predicted, which then affect each other."""

    def check(self, config: Any, *, name: str) -> None:
        if self.test_time and self.basis == "random":
            raise _refusal(f"{name}.test_time updates the basis, and {name}.basis=random fixes it. Drop one.")
        _check_directions(self.experts, f"{name}.experts", config)
        super().check(config, name=name)


def _check_directions(count: int, option: str, config: Any) -> None:
    """Refuse more experts than the model has dimensions, for a router with one direction for each."""
    if count > config.hidden_size:
        fault = f"each expert needs its own direction among this model's {config.hidden_size} dimensions"
        raise _refusal(f"{option} is {count}, and {fault}. Lower it.")


def _refusal(message: str) -> UsageError:
    return UsageError("bad_option", message)
