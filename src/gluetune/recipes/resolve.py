"""The one rule that refuses combinations and drops shortcuts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import get_args

from gluetune.errors import UsageError
from gluetune.recipes.spec import TRAITS, Slot, Spec

_SINGLE_SLOTS = ("readout", "schedule", "feed", "step")


def resolve(specs: Iterable[Spec], shortcuts: Iterable[Spec] = ()) -> list[Spec]:
    """All of `specs` in a fixed order, with those `shortcuts` that none of them bars."""
    chosen = list(specs)
    refuse_clashes(chosen)
    for spec in chosen:
        for trait in spec.needs:
            if trait not in traits(chosen):
                others = ", ".join(
                    other.name for other in chosen if other is not spec and other.slot != "feed"
                )
                reason = f"{spec.name} needs {TRAITS[trait]}, which it does not get from {others}"
                raise _refusal(reason + _origins([spec], chosen))
    chosen += [shortcut for shortcut in shortcuts if fits(shortcut, chosen)]
    return in_order(chosen)


def fits(spec: Spec, others: Sequence[Spec]) -> bool:
    return not any(_clashes([*others, spec])) and set(spec.needs) <= traits(others)


def traits(specs: Iterable[Spec]) -> set[str]:
    return {trait for spec in specs for trait in spec.has}


def needs(specs: Iterable[Spec]) -> set[str]:
    return {trait for spec in specs for trait in spec.needs}


def in_order(specs: Iterable[Spec]) -> list[Spec]:
    return sorted(
        specs, key=lambda spec: (get_args(Slot).index(spec.slot), spec.last - spec.first, spec.name)
    )


def refuse_clashes(specs: Sequence[Spec]) -> None:
    for clash in _clashes(specs):
        raise _refusal(clash)


def _clashes(specs: Sequence[Spec]) -> Iterator[str]:
    for spec, other in permutations(specs, 2):
        if spec.slot == other.slot and spec.slot in _SINGLE_SLOTS:
            clash = f"{spec.name} and {other.name} are both a {spec.slot}, and a run has one"
            yield clash + _origins([spec, other], specs)
        for trait, reason in spec.bars.items():
            if trait in other.has:
                clash = f"{spec.name} cannot be combined with {other.name}: {reason}"
                yield clash + _origins([spec, other], specs)


def _origins(pieces: Sequence[Spec], specs: Sequence[Spec]) -> str:
    """The user may never have named a piece that another one brought."""
    brought = [
        f"{piece.name} comes with {spec.name}"
        for piece in pieces
        for spec in specs
        if piece.name in spec.includes
    ]
    return f" ({', and '.join(brought)})" if brought else ""


def _refusal(reason: str) -> UsageError:
    return UsageError("bad_combination", f"{reason}. `gluetune methods NAME` shows what a method needs.")
