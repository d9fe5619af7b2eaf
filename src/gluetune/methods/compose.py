"""From the names in `--method` to a full set of pieces."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gluetune.errors import UsageError, unknown
from gluetune.methods import registry
from gluetune.recipes.arguments import TrainArguments, validated
from gluetune.recipes.resolve import fits, in_order, refuse_clashes, traits
from gluetune.recipes.spec import Rate, Slot, Spec

# For a part that declares no rate. It suits new, small sets of weights under AdamW.
_USUAL_RATE = Rate(5e-4, power=1)


def requested(args: TrainArguments, *, tasks: int = 1, federated: bool = False) -> list[Spec]:
    """The pieces that `--method` names, and those that the other options switch on."""
    named = registry.parse(args.method)
    if small := registry.small_model(args.model):
        named.append(small)
    switches = {
        "dp-sgd": args.epsilon,
        "mixture": tasks > 1 and all(spec.slot != "feed" for spec in with_included(named)),
        "federation": federated or args.simulate_clients,
    }
    return [
        *named,
        *(spec for name, on in switches.items() if on and (spec := registry.find(name)) not in named),
    ]


def implied_model(args: TrainArguments) -> str | None:
    """The small model that the method runs on unless told. A warm start has its source's."""
    named = [] if args.init_from else registry.parse(args.method)
    return next((spec.model for spec in with_included(named) if registry.small_model(spec.model)), None)


def completed(
    named: Sequence[Spec], context: Sequence[Spec] = (), *, readout: str = "head", part: str = "full"
) -> list[Spec]:
    """`named`, with the pieces that they include or prefer, and a default in each slot that is still empty.

    `context` holds the traits of the task and the backbone, once those are known.
    """
    specs = with_included(named)
    for spec in named:  # What an included piece would prefer alone, its includer knows better.
        for preferred in map(registry.find, spec.prefers):
            if preferred not in specs and fits(preferred, [*context, *specs]):
                specs.append(preferred)
    for default in map(registry.find, [readout, "shuffled", "adamw"]):
        if all(spec.slot != default.slot for spec in specs):
            specs.append(default)
    if "updates" in traits(specs) and "trains" not in traits(specs):
        specs.append(registry.find(part))
    refuse_clashes(specs)
    return specs


def with_included(named: Iterable[Spec]) -> list[Spec]:
    specs = list(named)
    for spec in specs:
        specs += [included for included in map(registry.find, spec.includes) if included not in specs]
    return specs


def step_of(specs: Iterable[Spec]) -> Spec:
    (step,) = (spec for spec in specs if spec.slot == "step")
    return step


def reads_training_rows(args: TrainArguments) -> bool:
    """Return whether the method's answers depend on the training rows at all."""
    found = traits(with_included(registry.parse(args.method)))
    return "no_training" not in found or "data_state" in found


def check_options(options: Mapping[str, Mapping[str, Any]]) -> None:
    """Catch a misspelt piece, key or value, whichever pieces the run ends up with."""
    specs = registry.every_spec()
    for name, values in options.items():
        if name not in specs:
            raise unknown("piece", name, specs)
        validated(specs[name].options, values, piece=name)


def configured(specs: Sequence[Spec], options: Mapping[str, Mapping[str, Any]]) -> dict[Slot, dict[str, Any]]:
    """By slot, each piece's options with the defaults filled in."""
    if unused := options.keys() - {spec.name for spec in specs}:
        name = min(unused)
        raise UsageError(
            "unused_option", f"--set {name}.… has no effect here. Add +{name} to --method, or drop it."
        )
    pieces: dict[Slot, dict[str, Any]] = {}
    for spec in specs:
        imposed = [other.settings.get(spec.name, {}) for other in specs]
        suited = [values for trait, values in spec.defaults_with.items() if trait in traits(specs)]
        values = ChainMap(*map(dict, [options.get(spec.name, {}), *imposed, *suited]))
        chosen = validated(spec.options, values, piece=spec.name)
        pieces.setdefault(spec.slot, {})[spec.name] = chosen.model_dump(mode="json")
    return pieces


def spelled(specs: Iterable[Spec]) -> str:
    """One spelling for a method, in whatever order its pieces were named."""
    ordered = sorted(
        in_order(specs), key=lambda spec: (spec.slot != "step", spec.slot in ("readout", "feed"))
    )
    return "+".join(spec.name for spec in ordered)


def default_rate(specs: Sequence[Spec], width: int, *, text_to_text: bool) -> float:
    """The lowest of the rates that the step and the trained parts give for each other. A small model's wins.

    It is 0 where none does and the step will measure its own, once there is a model.
    """
    step = step_of(specs)
    rates = []
    trained = [spec for spec in specs if "trains" in spec.has or step.name in spec.rates]
    for part in [spec for spec in trained if spec.slot == "backbone"] or trained:
        rate, factor = part.rates.get(step.name) or step.rates.get(part.name), 1.0
        if rate is None:
            if "measured_rate" in step.has:
                continue
            if step.rate_factor is None:
                raise UsageError(
                    "no_rate", f"{step.name}+{part.name} has no default learning rate. Give --lr."
                )
            rate, factor = part.rates.get("adamw", _USUAL_RATE), step.rate_factor
        rates.append(factor * rate.at(width, text_to_text=text_to_text))
    factor = math.prod(spec.rate_factor or 1.0 for spec in specs if spec is not step)
    return float(f"{factor * min(rates, default=0.0):.2g}")
