"""Putting one task's rows to a model that learned another. Labels meet by name, never by position."""

import re
from collections import defaultdict
from dataclasses import replace

from gluetune.errors import UsageError
from gluetune.tasks.task import Example, Prediction, Task

# A three-way inference model can answer a two-way task, as SuperGLUE's diagnostics expect.
_COARSER = {"neutral": "notentailment", "contradiction": "notentailment"}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


class Match:
    def __init__(self, learned: Task, asked: Task) -> None:
        if (learned.kind, len(learned.fields)) != (asked.kind, len(asked.fields)):
            raise UsageError(
                "wrong_task",
                f"The model reads {', '.join(learned.fields)} and answers with kind {learned.kind}, "
                f"but {asked.name} has {', '.join(asked.fields)} and kind {asked.kind}. "
                "Use a model that was trained for it.",
            )
        same_names = set(learned.fields) == set(asked.fields)
        self._fields = None if same_names else list(zip(learned.fields, asked.fields, strict=True))
        self._classes = None if learned.classes == asked.classes else _pair_classes(learned, asked)
        self._asked = asked

    def example(self, example: Example) -> Example:
        if self._fields is None:
            return example
        return replace(example, fields={ours: example.fields[theirs] for ours, theirs in self._fields})

    def prediction(self, answer: Prediction) -> Prediction:
        if self._classes is None or answer.probabilities is None:
            return answer
        summed: dict[str, float] = defaultdict(float)
        for name, probability in answer.probabilities.items():
            summed[self._classes[name]] += probability
        probabilities = {name: summed[name] for name in self._asked.classes}
        best = max(probabilities, key=probabilities.__getitem__)
        return Prediction(best, probabilities[best], probabilities)


def _pair_classes(learned: Task, asked: Task) -> dict[str, str]:
    named = {_plain(name): name for name in asked.classes}
    found = {
        name: named.get(_plain(name)) or named.get(_COARSER.get(_plain(name), "")) for name in learned.classes
    }
    if set(found.values()) != set(asked.classes):
        raise UsageError(
            "wrong_labels",
            f"The model answers {', '.join(learned.classes)}, and {asked.name} has "
            f"{', '.join(asked.classes)}. If a checkpoint has other names for the same classes, "
            "give the task's names in the checkpoint's order with --classes.",
        )
    return {name: match for name, match in found.items() if match}
