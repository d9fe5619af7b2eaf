"""`register`, which refuses a plug-in's malformed declaration and completes a sound one."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import Field, create_model

from gluetune.core.interfaces import Part, Step
from gluetune.errors import UsageError, unknown
from gluetune.messages import log
from gluetune.methods import plugins, registry
from gluetune.methods.basic import OptimizerOptions
from gluetune.methods.basic.optimizer_step import OptimizerStep
from gluetune.recipes.arguments import validated
from gluetune.recipes.spec import TRAITS, Options, Rate, Spec, imported

_BASES: Mapping[str, type] = {"part": Part, "term": Part, "step": Step}
#: The fields that map names to values, with the values' type and an example.
_MAPPINGS: Mapping[str, tuple[type, str]] = {
    "bars": (str, '{"compiled": "the reason"}'),
    "rates": (Rate, '{"adamw": Rate(1e-3)}'),
    "settings": (Mapping, '{"adamw": {"clip": 0}}'),
    "stored_defaults": (object, '{"rank": 8}'),
}
_FUNCTIONS = {
    "check": ["options", "config"],
    "settle": ["options"],
    "adapt": ["options", "pretrained"],
    "epochs": ["rows", "classes"],
}


def register(spec: Spec) -> None:
    """Add a plug-in method, which `--method` can then name and combine with others.

    Args:
        spec: Its declaration. The slot is `part`, `term` or `step`, and the name is lower-case with hyphens.
            Registering a name again replaces the earlier plug-in.

    Raises:
        UsageError: The declaration is malformed, or its class does not fit its slot.
    """
    if not isinstance(spec, Spec):
        raise _refusal("register takes a Spec, as in register(Spec(name=..., slot=..., build=...)).")
    if not (isinstance(spec.name, str) and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", spec.name)):
        raise _refusal(f"{spec.name!r} is no valid method name. Use a-z, 0-9 and hyphens.")
    if spec.name in registry.BUILT_IN:
        raise _refusal(f"{spec.name} is a built-in method. Give yours another name.")
    if spec.slot not in _BASES:
        raise unknown("slot", str(spec.slot), _BASES)
    build = _builder(spec)
    if fault := next(_faults_of_fields(spec), None) or next(_faults_of_class(spec, build), None):
        raise _refusal(f"The declaration of {spec.name} is wrong: {fault}.")
    for trait in (*spec.has, *spec.needs, *spec.bars):
        if trait not in TRAITS:
            raise unknown("trait", trait, TRAITS)
    spec = _completed(spec, build)
    if spec.slot == "step" and "updates" not in spec.has:
        raise _refusal(
            f'{spec.name} is a step, so it must declare has={{"updates"}}, or nothing would train.'
        )
    _check_named_methods(spec)
    registry.add(spec)
    plugins.remember(spec, sys._getframe(1).f_globals)


def _check_named_methods(spec: Spec) -> None:
    """Refuse a wrong setting for another method, and warn of a name that no method has.

    Such a name is not refused, since it may be that of a plug-in which is loaded later or only sometimes.
    """
    known = registry.every_spec() | {spec.name: spec}
    for name in sorted({*spec.rates, *spec.settings} - known.keys(), key=str):
        hint = unknown("method", str(name), known)
        log.warning(
            "What %s declares for %s applies only if a plug-in has that name. %s", spec.name, name, hint
        )
    for name in spec.settings.keys() & known.keys():
        try:
            validated(known[name].options, spec.settings[name], piece=name)
        except UsageError as error:
            raise _refusal(f"The declaration of {spec.name} has a wrong setting. {error}") from None


def _refusal(message: str) -> UsageError:
    return UsageError("bad_plugin", message)


def _builder(spec: Spec) -> Any:
    """Return what `spec.build` is or names."""
    try:
        return spec.build and imported(spec.build)
    except (ImportError, AttributeError, ValueError) as error:
        raise _refusal(f"The build of {spec.name}, {spec.build!r}, cannot be imported: {error}.") from error


def _faults_of_fields(spec: Spec) -> Iterator[str]:
    """Yield what is wrong with the fields other than `build`. A later check may rely on the earlier ones."""
    if not (isinstance(spec.options, type) and issubclass(spec.options, Options)):
        yield "options must be a subclass of gluetune.extend.Options"
    for field in ("has", "needs", "includes", "prefers"):
        names = getattr(spec, field)
        if isinstance(names, str):
            yield f'{field} must be a collection of names, as in {field}=["{names}"]'
        if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
            yield f"{field} must be a collection of names"
    for field, (kind, example) in _MAPPINGS.items():
        values = getattr(spec, field)
        if not (isinstance(values, Mapping) and all(isinstance(value, kind) for value in values.values())):
            yield f"{field} must be a dictionary of {kind.__name__} values, as in {field}={example}"
    if not all(isinstance(rate.base, int | float) and rate.base > 0 for rate in spec.rates.values()):
        yield "each Rate must be a number above 0"
    if spec.steps is not None and not (isinstance(spec.steps, int) and spec.steps >= 0):
        yield "steps must be a whole number, 0 or more"
    for option in sorted(spec.stored_defaults.keys() - spec.options.model_fields.keys()):
        yield f"stored_defaults names {option}, which is none of its options"
    for field, arguments in _FUNCTIONS.items():
        function = getattr(spec, field)
        if function and not (isinstance(function, str) or _accepts(function, arguments)):
            yield f"{field} must be a function of ({', '.join(arguments)})"
    if spec.rate_factor is not None and not (
        isinstance(spec.rate_factor, int | float) and spec.rate_factor > 0
    ):
        yield "rate_factor must be a number above 0"
    for trait in sorted(spec.bars.keys() & set(spec.needs)):
        yield f"it both needs and bars {trait}, so no run could use it"


def _faults_of_class(spec: Spec, build: Any) -> Iterator[str]:
    """Yield what would keep `build` from making a component for the slot."""
    base = _BASES[spec.slot]
    if isinstance(build, Part | Step) or not callable(build):
        yield f"build must be a subclass of {base.__name__}, and not {'an instance' if build else 'left out'}"
    if isinstance(build, type) and not issubclass(build, base):
        kinds = "Step or OptimizerStep" if base is Step else "Part"
        yield f"the slot {spec.slot} needs a subclass of {kinds}, which {build.__name__} is not"
    if inspect.isabstract(build):
        yield f"{build.__name__} must define {' and '.join(sorted(build.__abstractmethods__))}"
    arguments = _arguments(vars(base)["__init__"])[1:]
    if not _accepts(build, arguments):
        yield f"its build is called with ({', '.join(arguments)}), which it does not take"
    if isinstance(build, type):
        for owner in (base, OptimizerStep) if issubclass(build, OptimizerStep) else (base,):
            yield from _faults_of_hooks(build, owner)
        hooks = (name for name, hook in vars(base).items() if inspect.isfunction(hook) and name[0] != "_")
        if spec.slot == "term" and all(getattr(build, hook) is getattr(base, hook) for hook in hooks):
            yield f"{build.__name__} would change nothing, as it defines no hook, such as term or weigh"


def _faults_of_hooks(build: type, base: type) -> Iterator[str]:
    for name, hook in vars(base).items():
        own = inspect.getattr_static(build, name)
        if name != "__init__" and inspect.isfunction(hook) and inspect.isfunction(own):
            if name.startswith("_") and name != "__call__":
                if own is not hook:
                    yield f"{build.__name__}.{name} hides a method of {base.__name__}, and needs another name"
            elif not _accepts(own, arguments := _arguments(hook)):
                yield f"{build.__name__}.{name} must take ({', '.join(arguments)})"


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _accepts(function: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def _completed(spec: Spec, build: Any) -> Spec:
    """Return the declaration with all that follows from its slot and its class."""
    has = set(spec.has) - {"any_gradient"}
    if spec.slot == "term":  # In a run that trains nothing, a loss term would silently do nothing.
        return replace(spec, has=has, needs={*spec.needs, "updates"})
    if not (isinstance(build, type) and issubclass(build, OptimizerStep)):
        return replace(spec, has=has)
    # A step that computes gradients in its own way could bypass DP-SGD, or be bypassed by it.
    if all(getattr(build, hook) is getattr(OptimizerStep, hook) for hook in ("__call__", "differentiate")):
        has.add("any_gradient")
    return replace(
        spec,
        options=_with_optimizer_options(spec),
        has={*has, "gradients", "updates"},
        needs={*spec.needs, "trains"},
        rate_factor=spec.rate_factor or 1.0,
    )


def _with_optimizer_options(spec: Spec) -> type[Options]:
    """Return the step's options beside `OptimizerOptions`, of which it can change only the defaults.

    The step reads those itself, so a wider type would let through values that it cannot act on.
    """
    own, usual = spec.options, OptimizerOptions.model_fields
    defaults = {name: field.default for name, field in own.model_fields.items() if name in usual}
    try:
        chosen = validated(OptimizerOptions, defaults, piece=spec.name)
    except UsageError as error:
        raise _refusal(f"The declaration of {spec.name} has a wrong default. {error}") from None
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation(), Field(getattr(chosen, name), description=field.description))
        for name, field in usual.items()
    }
    return create_model(own.__name__, __base__=own, __module__=own.__module__, **fields)
