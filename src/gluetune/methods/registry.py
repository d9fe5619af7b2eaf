"""Every method by name: those built in, and those that plug-ins add."""

import re
import runpy
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gluetune.errors import GluetuneError, UsageError, unknown
from gluetune.methods import (
    baselines,
    basic,
    distillation,
    dp_sgd,
    experts,
    federated,
    few_shot,
    grafts,
    multitask,
    peft,
    plugins,
    quantised,
    robust,
    routing,
    small,
    transfer,
    zeroth_order,
)
from gluetune.recipes.spec import TRAITS, Spec

_FAMILIES = (
    basic,
    peft,
    transfer,
    experts,
    multitask,
    few_shot,
    robust,
    routing,
    grafts,
    distillation,
    quantised,
    dp_sgd,
    federated,
    zeroth_order,
    baselines,
    small,
)
BUILT_IN = {spec.name: spec for family in _FAMILIES for spec in family.SPECS}
_added: dict[str, Spec] = {}


def register(spec: Spec) -> None:
    """Make `spec` a method that `--method` can name and combine with others."""
    if spec.name in BUILT_IN:
        raise UsageError("bad_plugin", f"{spec.name} is a built-in method. Give yours another name.")
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", spec.name):
        raise UsageError(
            "bad_plugin", f"A method's name is lower-case with hyphens, which {spec.name!r} is not."
        )
    if spec.slot not in ("part", "term", "step"):
        raise unknown("slot", spec.slot, ("part", "term", "step"))
    for trait in (*spec.has, *spec.needs, *spec.bars):
        if trait not in TRAITS:
            raise unknown("trait", trait, TRAITS)
    if spec.slot == "term":  # Without steps it would be in the method's name, and do nothing.
        spec = replace(spec, needs={*spec.needs, "updates"})
    _added[spec.name] = spec
    plugins.remember(spec, sys._getframe(1).f_globals)


def load_plugins(paths: Iterable[str]) -> None:
    for path in paths:
        if not Path(path).is_file():
            raise UsageError("bad_plugin", f"--plugin {path} is not a file.")
        try:
            runpy.run_path(path, run_name=f"gluetune_plugin_{Path(path).stem}")
        except GluetuneError:
            raise
        except Exception as error:
            raise UsageError(
                "bad_plugin", f"--plugin {path} failed: {type(error).__name__}: {error}"
            ) from error


def every_spec() -> dict[str, Spec]:
    return BUILT_IN | _added


def find(name: str) -> Spec:
    specs = every_spec()
    if name not in specs:
        raise unknown("method", name, specs)
    return specs[name]


def parse(method: str | None) -> list[Spec]:
    """The pieces that `lora+smart` names."""
    if method is None:
        return []
    specs = [find(name) for name in dict.fromkeys(part.strip().lower() for part in method.split("+"))]
    for spec in specs:
        if spec.slot == "backbone":
            raise UsageError("bad_option", f"{spec.name} is a model. Give it as --model {spec.name}.")
    return specs


def mentions(method: str | None, piece: str) -> bool:
    return find(piece) in parse(method)


def small_model(name: str | None) -> Spec | None:
    """The model that is built in under `name`. A folder that is called the same is written ./name."""
    spec = BUILT_IN.get((name or "").lower())
    return spec if spec and spec.slot == "backbone" else None
