"""Describes each run's protocol (how it was trained, selected and scored), and how arms differ in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from gluetune.analysis.formats import settings
from gluetune.analysis.grouping import grouped
from gluetune.messages import Notice
from gluetune.recipes.recipe import Budget
from gluetune.runs.record import Prompting, Protocol, Record

#: Protocol fields that are described separately, or that change no prediction.
_NOT_LISTED = {
    "split",
    "complete",
    "trained_rows",
    "available_rows",
    "held_out_rows",
    "selected_step",
    "stopped_step",
    "calibrated_on",
    "prompting",
}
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
    "inference_models": (
        "started from {}, which had learned inference",
        "did not start from an inference model",
    ),
    "sources": ("learned first from {}", "no source tasks"),
    "teachers": ("distilled from {}", "no teacher"),
    "labelled_by": ("trained on rows that were model-labelled by {}", "trained on the given labels"),
    "members": ("an ensemble of {} runs", "a single model"),
    "joint_with": ("trained jointly with {}", "trained on this task alone"),
    "clients": ("federated over {} clients", "not federated"),
}
#: A run's own warnings that bear on its score.
_WARNINGS = {
    "time_limit": ("took all its steps", "ran out of time before its last step"),
    "leak": ("trained on none of the scored rows", "trained on some of the scored rows"),
    "seen_task": (
        "its starting model is not known to have learned this task",
        "its starting model may have learned this task",
    ),
    "leak_unchecked": ("its training rows are known", "may have trained on some of the scored rows"),
}


class Aspect(NamedTuple):
    """One aspect of a protocol in words, such as "trained on all 2,490 rows"."""

    phrase: str
    #: Whether a reader would assume this without being told.
    usual: bool


class Protocols:
    """The protocols of all the arms on one task, arranged by aspect so that they can be compared."""

    def __init__(self, arms: Mapping[str, Sequence[Record]]) -> None:
        self._aspects: dict[str, dict[str, Aspect]] = defaultdict(dict)
        for arm, records in arms.items():
            runs = [dict(_aspects(record)) for record in records]
            for key in dict.fromkeys(key for run in runs for key in run):
                self._aspects[key][arm] = _merge_aspects(run[key] for run in runs if key in run)
        self._add_fingerprints(arms)

    def notes(self, arm: str) -> list[str]:
        """Return notes on each way in which an arm's protocol is unusual or differs from the other arms'."""
        notes = []
        for arms in self._aspects.values():
            aspect = arms.get(arm)
            if aspect and (not aspect.usual or any(each.usual and each != aspect for each in arms.values())):
                notes.append(aspect.phrase)
        return notes

    def between(self, a: str, b: str) -> list[str]:
        """Return a phrase for each aspect in which the protocols of two arms differ."""
        return [
            f"{a}: {arms[a].phrase}; {b}: {arms[b].phrase}"
            for arms in self._aspects.values()
            if a in arms and b in arms and arms[a] != arms[b]
        ]

    def notices(self, task: str) -> Iterator[Notice]:
        """Warn of each aspect in which the arms differ, and of unusual selection or scoring in all."""
        for key, arms in self._aspects.items():
            sides = grouped(arms, arms.__getitem__)
            summary = "; ".join(f"{', '.join(names)}: {aspect.phrase}" for aspect, names in sides.items())
            if len(sides) > 1:
                yield Notice("protocol", f"The protocols on {task} differ. {summary}.")
            elif key in ("selected_on", "scored_rows") and not next(iter(sides)).usual:
                yield Notice("protocol", f"On {task}, {summary}.")

    def _add_fingerprints(self, arms: Mapping[str, Sequence[Record]]) -> None:
        """Add the data's fingerprint to arms that trained on equally many rows, but not the same ones.

        Another --data-seed or an edited file has that effect.
        """
        samples = {
            arm: sorted({record.data["train"].fingerprint[:6] for record in records})
            for arm, records in arms.items()
            if all(map(_has_fingerprint, records))
        }
        counted = dict(self._aspects["trained_rows"])
        for arm, hashes in samples.items():
            if any(counted[other] == counted[arm] and theirs != hashes for other, theirs in samples.items()):
                phrase = f"{counted[arm].phrase} (fingerprint {', '.join(hashes)})"
                self._aspects["trained_rows"][arm] = Aspect(phrase, False)


def scored_rows(record: Record) -> str:
    """Describe the rows that a run was scored on, as in `200 of the 872 rows of validation`."""
    splits = record.result.splits if record.result else {}
    n = sum(split.n for split in splits.values())
    whole = sum(record.data[name].full_size for name in splits if name in record.data)
    return f"{f'{n:,} of the {whole:,}' if n < whole else f'the {n:,}'} rows of {record.protocol.split}"


def epsilon_of(record: Record) -> float | None:
    """Return the ε that training the model spent, or None if it was not private.

    An evaluation of format 1 recorded only the budget, which is then returned.
    """
    if record.privacy:
        return record.privacy.model_epsilon or record.privacy.epsilon
    budget = _budget(record)
    return budget.epsilon if budget else None


def _budget(record: Record) -> Budget | None:
    stored = record.recipe.get("privacy")
    return Budget.model_validate(stored) if stored else None


def _has_fingerprint(record: Record) -> bool:
    """Return whether a run recorded a hash of its training rows. A private run does not."""
    return "train" in record.data and record.protocol.trained_rows > 0 and _budget(record) is None


def _aspects(record: Record) -> Iterator[tuple[str, Aspect]]:
    """Yield the name and the description of each aspect of a run's protocol."""
    protocol = record.protocol
    scored = "the whole split" if protocol.complete else f"a subsample, {scored_rows(record)}"
    yield "scored_rows", Aspect(f"scored on {scored}", protocol.complete)
    if record.backbone:
        in_int8 = record.recipe.get("precision") == "int8"
        yield "precision", Aspect(f"multiplied in {'int8' if in_int8 else 'floating point'}", not in_int8)
    if protocol.prompting:
        yield "prompting", Aspect(_describe_prompting(protocol.prompting), False)
    if record.language_model:
        yield (
            "trained_rows",
            Aspect("not trained on the task, though its pretraining may have held it", False),
        )
        return
    if record.command == "score" or (record.command == "evaluate" and not protocol.available_rows):
        yield "trained_rows", Aspect("trained elsewhere, by an unknown protocol", False)
        return
    yield "trained_rows", _trained_rows(protocol)
    # Runs are compared by their budget, because the ε that a federation spends varies with the seed.
    budget = _budget(record)
    privacy = f"private at ε = {budget.epsilon:g} and δ = {budget.delta:g}" if budget else "not private"
    yield "privacy", Aspect(privacy, budget is None)
    usual = Protocol().model_dump(mode="json")
    for key, value in protocol.model_dump(mode="json", exclude=_NOT_LISTED).items():
        yield key, Aspect(_describe_field(key, value), value == usual[key])
    raised = {warning.code for warning in record.warnings}
    if record.leak:  # Those rows were left out. Only a run of format 1 warns of a leak and scores it.
        raised.discard("leak")
    for code, phrases in _WARNINGS.items():
        yield code, Aspect(phrases[code in raised], code not in raised)


def _describe_prompting(prompting: Prompting) -> str:
    wording = sha256(repr((prompting.prompt.template, prompting.prompt.answers)).encode()).hexdigest()[:6]
    form = "in a chat" if prompting.chat else "as plain text"
    return f"prompt {wording} {form}, with {prompting.shots or 'no'} shots, answered by {prompting.answer_by}"


def _trained_rows(protocol: Protocol) -> Aspect:
    trained, available = protocol.trained_rows, protocol.available_rows
    if trained >= available:
        return Aspect(f"trained on all {trained:,} rows", True)
    if trained and trained + protocol.held_out_rows >= available:
        return Aspect(f"trained on all {trained:,} rows that were not held out", True)
    rows = f"{trained:,} of the {available:,} rows" if trained else "no rows"
    return Aspect(f"trained on {rows}", False)


def _describe_field(key: str, value: object) -> str:
    """Put one field of the protocol into words. A field with no set wording reads as its name and value."""
    if key in _IF_SET:
        present, absent = _IF_SET[key]
        joiner = ", then " if key == "warm_starts" else ", "
        return present.format(joiner.join(value) if isinstance(value, list) else value) if value else absent
    if phrase := _WORDING.get(key, {}).get(str(value)):
        return phrase
    words = key.replace("_", " ")
    return ", ".join(f"{name} {text}" for name, text in settings({words: value or None})) or f"no {words}"


def _merge_aspects(aspects: Iterable[Aspect]) -> Aspect:
    """Join with "or" the phrases of an arm's seeds, which may differ, as when some run out of time."""
    distinct = sorted(set(aspects))
    return Aspect(" or ".join(each.phrase for each in distinct), all(each.usual for each in distinct))
