"""Each run's protocol in words, and where the arms on a task depart from one another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gluetune.analysis.formats import settings
from gluetune.analysis.grouping import grouped
from gluetune.messages import Notice
from gluetune.recipes.recipe import Budget
from gluetune.runs.record import Protocol, Record

#: Worded apart from the rest, or of no consequence to any answer.
_NOT_LISTED = {"split", "complete", "trained_rows", "available_rows", "selected_step", "calibrated_on"}
_WORDING = {
    "selected_on": {
        "none": "no checkpoint or setting was selected",
        "holdout": "selected on held-out training rows",
        "half": "selected on one half of the validation split",
        "validation": "selected on the reported split, so the score is optimistic",
    },
    "estimate": {
        "direct": "the saved model was scored",
        "holdout": "scored on held-out rows that the saved model then learned",
        "cross-validation": "scored by cross-validation",
    },
}
#: How a field reads if it is set, and if it is not.
_IF_SET = {
    "warm_starts": ("warm start from {}", "no warm start"),
    "sources": ("learned first from {}", "no source tasks"),
    "teachers": ("distilled from {}", "no teacher"),
    "members": ("an ensemble of {} runs", "a single model"),
    "joint_with": ("trained jointly with {}", "trained on this task alone"),
    "clients": ("federated over {} clients", "not federated"),
}
#: A run's own warnings that bear on its score.
_WARNINGS = {
    "time_limit": ("took all its steps", "ran out of time before its last step"),
    "leak": ("trained on none of the scored rows", "trained on some of the scored rows"),
    "leak_unchecked": ("its training rows are known", "may have trained on some of the scored rows"),
}


class Aspect(NamedTuple):
    phrase: str
    #: What a reader would take for granted.
    usual: bool


class Protocols:
    """The protocols of all the arms on one task."""

    def __init__(self, arms: Mapping[str, Sequence[Record]]) -> None:
        self._aspects: dict[str, dict[str, Aspect]] = defaultdict(dict)
        for arm, records in arms.items():
            runs = [dict(_aspects(record)) for record in records]
            for key in dict.fromkeys(key for run in runs for key in run):
                self._aspects[key][arm] = _either(run[key] for run in runs if key in run)
        self._tell_samples_apart(arms)

    def notes(self, arm: str) -> list[str]:
        """All that is unusual about an arm, and all that is usual in another way than for the others."""
        return [
            own.phrase
            for arms in self._aspects.values()
            if (own := arms.get(arm)) and (not own.usual or any(o.usual and o != own for o in arms.values()))
        ]

    def between(self, a: str, b: str) -> list[str]:
        return [
            f"{a}: {arms[a].phrase}; {b}: {arms[b].phrase}"
            for arms in self._aspects.values()
            if a in arms and b in arms and arms[a] != arms[b]
        ]

    def notices(self, task: str) -> Iterator[Notice]:
        for key, arms in self._aspects.items():
            sides = grouped(arms, arms.__getitem__)
            told = "; ".join(f"{', '.join(names)}: {aspect.phrase}" for aspect, names in sides.items())
            if len(sides) > 1:
                yield Notice("protocol", f"The protocols on {task} differ. {told}.")
            elif key in ("selected_on", "scored_rows") and not next(iter(sides)).usual:
                yield Notice("protocol", f"On {task}, {told}.")

    def _tell_samples_apart(self, arms: Mapping[str, Sequence[Record]]) -> None:
        """As many rows need not be the same rows: another --data-seed, or a file that has been edited."""
        samples = {
            arm: sorted({record.data["train"].fingerprint[:6] for record in records})
            for arm, records in arms.items()
            if all(map(_has_fingerprint, records))
        }
        counted = dict(self._aspects["trained_rows"])
        for arm, own in samples.items():
            if any(counted[other] == counted[arm] and its != own for other, its in samples.items()):
                phrase = f"{counted[arm].phrase} (fingerprint {', '.join(own)})"
                self._aspects["trained_rows"][arm] = Aspect(phrase, False)


def scored_rows(record: Record) -> str:
    """Such as `200 of the 872 rows of validation`."""
    splits = record.result.splits if record.result else {}
    n = sum(split.n for split in splits.values())
    whole = sum(record.data[name].full_size for name in splits if name in record.data)
    return f"{f'{n:,} of the {whole:,}' if n < whole else f'the {n:,}'} rows of {record.protocol.split}"


def epsilon_of(record: Record) -> float | None:
    """What the model's training spent or, in an evaluation of format 1, what it was allowed."""
    if record.privacy:
        return record.privacy.model_epsilon or record.privacy.epsilon
    budget = _budget(record)
    return budget.epsilon if budget else None


def _budget(record: Record) -> Budget | None:
    stored = record.recipe.get("privacy")
    return Budget.model_validate(stored) if stored else None


def _has_fingerprint(record: Record) -> bool:
    """A private run keeps no hash of its training rows."""
    return "train" in record.data and record.protocol.trained_rows > 0 and _budget(record) is None


def _aspects(record: Record) -> Iterator[tuple[str, Aspect]]:
    protocol = record.protocol
    scored = "the whole split" if protocol.complete else f"a subsample, {scored_rows(record)}"
    yield "scored_rows", Aspect(f"scored on {scored}", protocol.complete)
    if record.command == "score" or (record.command == "evaluate" and not protocol.available_rows):
        yield "trained_rows", Aspect("trained elsewhere, by an unknown protocol", False)
        return
    yield "trained_rows", _trained_rows(protocol)
    # The budget, since what a federation spends of it varies with the seed.
    budget = _budget(record)
    privacy = f"private at ε = {budget.epsilon:g} and δ = {budget.delta:g}" if budget else "not private"
    yield "privacy", Aspect(privacy, budget is None)
    usual = Protocol().model_dump(mode="json")
    for key, value in protocol.model_dump(mode="json", exclude=_NOT_LISTED).items():
        yield key, Aspect(_worded(key, value), value == usual[key])
    raised = {warning.code for warning in record.warnings}
    if record.leak:  # Those rows were left out. Only a run of format 1 warns of a leak and scores it.
        raised.discard("leak")
    for code, phrases in _WARNINGS.items():
        yield code, Aspect(phrases[code in raised], code not in raised)


def _trained_rows(protocol: Protocol) -> Aspect:
    trained, available = protocol.trained_rows, protocol.available_rows
    if trained >= available:
        return Aspect(f"trained on all {trained:,} rows", True)
    return Aspect(
        f"trained on a subsample, {trained:,} of {available:,} rows" if trained else "trained on no rows",
        False,
    )


def _worded(key: str, value: object) -> str:
    if key in _IF_SET:
        present, absent = _IF_SET[key]
        joiner = ", then " if key == "warm_starts" else ", "
        return present.format(joiner.join(value) if isinstance(value, list) else value) if value else absent
    if phrase := _WORDING.get(key, {}).get(str(value)):
        return phrase
    words = key.replace("_", " ")
    return ", ".join(f"{name} {text}" for name, text in settings({words: value or None})) or f"no {words}"


def _either(aspects: Iterable[Aspect]) -> Aspect:
    """An arm's seeds may differ, as when a time limit stops each at another step."""
    distinct = sorted(set(aspects))
    return Aspect(" or ".join(each.phrase for each in distinct), all(each.usual for each in distinct))
